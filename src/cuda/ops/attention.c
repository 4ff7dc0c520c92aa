// Attention in one kernel, with no matrix of scores in memory. A cache is read where it lies, as
// far as it is filled.
//
// Floor for one short sequence: one launch and one trip to L2, about 1.3 us. There the warps of a
// block share 16 queries and split the keys. For a batch of short sequences it is one pass over the
// operands and the result. For long ones it is 256 cycles of a multiprocessor for each 64 x 64
// scores: in exponentials and, at head size 64, also in products.
#include "cuda/strided.h"
#include "ir/cached_attention.h"

enum { MOST_HEAD_SIZE = 256, WARP_QUERIES = 16 };
enum { MOST_SPLITS = 4, LONG_KEYS = 256, VERY_LONG_KEYS = 1536 };  // of kernels/attention_hopper.cu
// Half of what a multiprocessor of Hopper has, so that the next kernel can start beside this one.
enum { HALF_OF_SHARED = 113 * 1024 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target;
  if (node->dtype == F64 || (node->count > 3 && node->in[3]->dtype == F64)) return false;
  if (node->op == OP_CACHED_ATTENTION && !((float)node->attrs.cached_attention.scale > 0))
    return false;
  for (int i = 1; i <= 2; i++) {
    Sym *size = ir_dim(g, node->in[i], 3);
    if (guard_less(g, sym_int(g, MOST_HEAD_SIZE), size)) return false;
    guard_value(g, size);
  }
  return true;
}

static bool is_cached(const Kernel *k) { return k->node->op == OP_CACHED_ATTENTION; }
static bool is_paged(const Kernel *k) {
  return is_cached(k) && cached_attention_of_node(k->node).table;
}
static int key_axis(const Kernel *k) { return is_cached(k) && !is_paged(k) ? 2 : 1; }
static int head_size(const Kernel *k) { return (int)k->node->in[1]->shape.dim[3]->value; }
static int value_size(const Kernel *k) { return (int)k->node->shape.dim[3]->value; }
static Sym *key_heads(const Kernel *k) { return k->node->in[1]->shape.dim[3 - key_axis(k)]; }

// Without a mask, the largest score is looked for before scaling.
static bool is_masked(Attention a) { return a.mask || !((float)a.scale > 0); }

static Sym *key_count(const Kernel *k) {
  return is_cached(k) ? k->node->attrs.cached_attention.longest : k->node->in[1]->shape.dim[1];
}

// Heads that share their keys share a block, which then spans few tokens and so little of the
// diagonal.
static Sym *packed_heads(Kernel *k) {
  bool packs = is_cached(k) || (k->node->attrs.attention.causal && k->node->count == 3);
  return packs ? sym_div(k->g, k->node->shape.dim[2], key_heads(k)) : sym_int(k->g, 1);
}

static Sym *query_count(Kernel *k) { return sym_mul(k->g, k->node->shape.dim[1], packed_heads(k)); }
static Sym *head_count(Kernel *k) { return sym_div(k->g, k->node->shape.dim[2], packed_heads(k)); }

static Sym *block_count(Kernel *k, int queries) {
  Graph *g = k->g;
  return sym_mul(g, sym_mul(g, k->node->shape.dim[0], head_count(k)),
                 sym_ceil_div(g, query_count(k), sym_int(g, queries)));
}

static Sym *exceeds(Kernel *k, Sym *count, int64_t bound) {
  return sym_less(k->g, sym_int(k->g, bound), count);
}

static Sym *within(Kernel *k, Sym *count, int64_t bound) {
  return sym_less(k->g, count, sym_int(k->g, bound + 1));
}

static int row_bytes(const Kernel *k, int size) {
  return (int)align_up((size_t)size * dtype_size(k->node->dtype), 64);
}

// The tiles, or the partial sums that then take their place.
static int shared_bytes(const Kernel *k, int warps, int queries, int keys) {
  int tiles = (queries + keys) * row_bytes(k, head_size(k)) + keys * row_bytes(k, value_size(k));
  int sums = warps * WARP_QUERIES * ((int)align_up(value_size(k), 32) + 8);
  return (int)max64(tiles, sums * (int)sizeof(float));
}

// How kernels/attention.cu divides its work.
typedef struct {
  int key_warps, run, span;
  bool is_one_run;
  // Blocks that start early crowd on the multiprocessors that the kernel before leaves idle. With
  // this each claims too much memory to share one, which saves up to 2 us.
  bool is_alone;
  int resident;  // blocks that the registers of a multiprocessor must hold
  int warps;
} Split;

static int split_queries(const Split *s) { return WARP_QUERIES * s->warps / s->key_warps; }

static int split_bytes(const Kernel *k, const Split *s) {
  int keys = s->is_one_run ? s->span : 2 * s->span;
  return shared_bytes(k, s->warps, split_queries(s), keys) + keys * (int)sizeof(float);
}

// Wide heads take fewer keys at once, and then fewer queries.
static void shrink(Split *s) {
  if (s->span == 16) {
    s->warps /= 2;
    return;
  }
  s->span /= 2;
  s->run = (int)max64(16, min64(s->run, s->span / s->key_warps));
  if (s->key_warps * s->run > s->span) s->key_warps /= 2, s->warps /= 2;
}

// One run that does not fit is left out.
static void add_split(Kernel *k, Sym *condition, Split s) {
  Graph *g = k->g;
  const Gpu *gpu = k->target->gpu;
  s.warps = 8;
  while (split_bytes(k, &s) > min64(gpu->shared_bytes, HALF_OF_SHARED)) {
    if (s.is_one_run) return;
    shrink(&s);
  }
  Sym *blocks = block_count(k, split_queries(&s));
  int bytes = split_bytes(k, &s);
  if (s.is_one_run) condition = sym_mul(g, condition, within(k, key_count(k), s.span));
  if (s.is_alone) condition = sym_mul(g, condition, within(k, blocks, gpu->multiprocessors));
  int most_bytes = gpu->architecture == 90 ? HALF_OF_SHARED + 1024 : bytes;
  const char *defines =
      arena_format(g->arena,
                   "constexpr int WARPS = %d, KEY_WARPS = %d, RUN = %d, SPAN = %d, ONE_RUN = %d, "
                   "RESIDENT = %d;\n",
                   s.warps, s.key_warps, s.run, s.span, s.is_one_run, (int)max64(s.resident, 1));
  kernel_variant(k, (Variant){condition,
                              "attention",
                              defines,
                              {blocks},
                              32 * s.warps,
                              s.is_alone ? most_bytes : bytes,
                              .most_shared_bytes = most_bytes});
}

// How kernels/attention_hopper.cu divides its work.
typedef struct {
  int warps, tile, stages, resident;
  bool is_staggered;
} Turns;

static void add_turns(Kernel *k, Sym *condition, Turns t) {
  Graph *g = k->g;
  Sym *blocks = block_count(k, WARP_QUERIES * t.warps);
  Variant variant = {
      .name = "attention_hopper",
      .defines = arena_format(g->arena,
                              "constexpr int WARPS = %d, TILE = %d, STAGES = %d, STAGGERED = %d, "
                              "RESIDENT = %d, MOST_SPLITS = %d;\n",
                              t.warps, t.tile, t.stages, t.is_staggered, t.resident, MOST_SPLITS),
      .grid = {blocks},
      .threads = 32 * t.warps,
      .shared_bytes = shared_bytes(k, t.warps, WARP_QUERIES * t.warps, t.stages * t.tile)};
  // A cluster splits the keys, if all blocks still run at once and each gets a few tiles.
  for (int splits = MOST_SPLITS; splits; splits--) {
    Sym *pays = sym_mul(g, within(k, blocks, t.resident * k->target->gpu->multiprocessors / splits),
                        exceeds(k, key_count(k), (int64_t)2 * t.tile * splits));
    variant.condition = splits > 1 ? sym_mul(g, condition, pays) : condition;
    variant.grid[1] = sym_int(g, splits);
    variant.cluster[0] = variant.cluster[2] = splits > 1;
    variant.cluster[1] = splits;
    kernel_variant(k, variant);
  }
}

static void add_warpgroups(Kernel *k, Sym *condition, int widest) {
  if (widest <= 64 || widest > 128) {
    add_turns(k, condition, widest <= 64 ? (Turns){4, 64, 2, 4} : (Turns){8, 64, 2, 1});
    return;
  }
  if (is_cached(k) || !is_masked(attention_of_node(k->node)))
    add_turns(k, sym_mul(k->g, condition, exceeds(k, key_count(k), VERY_LONG_KEYS)),
              (Turns){8, 128, 3, 1, true});
  add_turns(k, condition, (Turns){8, 64, 4, 1, true});
}

static void add_variants(Kernel *k) {
  const Gpu *gpu = k->target->gpu;
  int widest = (int)max64(head_size(k), value_size(k));
  Sym *always = sym_int(k->g, 1);
  if (is_cached(k) && k->node->dtype != F32 && gpu->architecture == 90) {
    add_warpgroups(k, always, widest);
    return;
  }
  add_split(k, always, (Split){8, 16, 128, .is_one_run = true, .is_alone = true});
  if (k->node->dtype == F32) {
    int run = widest > 32 ? 16 : 32;
    add_split(k, always, (Split){4, run, 4 * run, .is_alone = true});
    add_split(k, NULL, (Split){4, run, 4 * run, .resident = widest > 32 ? 1 : 2});
    return;
  }
  Sym *is_many = exceeds(k, block_count(k, WARP_QUERIES), (int64_t)6 * gpu->multiprocessors);
  Sym *is_long = exceeds(k, key_count(k), LONG_KEYS);
  // Narrow heads leave the warpgroups' products too little to do for short sequences.
  if (gpu->architecture == 90)
    add_warpgroups(k, widest > 32 ? sym_max(k->g, is_long, is_many) : is_long, widest);
  if (gpu->architecture != 90 || widest <= 32)
    add_split(k, is_many, (Split){1, 64, 64, .resident = widest <= 32 ? 3 : 1});
  for (int is_alone = 1; is_alone >= 0; is_alone--)
    add_split(k, exceeds(k, key_count(k), 128), (Split){4, 64, 256, true, is_alone});
  add_split(k, always, (Split){4, 32, 128, .is_alone = true});
  add_split(k, NULL, (Split){4, 32, 128});
}

static const char *joined(Kernel *k, const char *name, const char *suffix) {
  return arena_format(k->g->arena, "%s_%s", name, suffix);
}

// NAME_SIZE and so on, for the macro OPERAND.
static void define_operand(Kernel *k, const char *name, Node *node, int token_axis, bool is_even) {
  Graph *g = k->g;
  Sym *size = ir_dim(g, node, 3), *zero = sym_int(g, 0);
  int lanes = kernel_lanes(k, size, 16 / dtype_size(node->dtype));
  Strided view;
  bool is_strided = find_strides(k, node, &view);
  if (is_strided) {
    kernel_note_size(k, ir_size(g, view.source));
    kernel_buffer(k, name, node->dtype, buffer_of(k->s, view.source));
    kernel_define(k, joined(k, name, "COMPUTE(...)"), "%s", "");
  } else {
    view = (Strided){NULL, zero, {zero, zero, zero, zero}};
    kernel_define(k, name, "((const T *)nullptr)");
    kernel_reader(k, joined(k, name, "COMPUTE"), node, node->shape, lanes);
  }
  kernel_define(k, joined(k, name, "SIZE"), "%d", (int)size->value);
  kernel_define(k, joined(k, name, "LANES"), "%d", lanes);
  kernel_define(k, joined(k, name, "IS_STRIDED"), "%d", is_strided);
  kernel_define(k, joined(k, name, "HAS_PIECES"), "%d", strided_has_pieces(g, node, &view));
  kernel_define(k, joined(k, name, "IS_EVEN"), "%d", is_even);
  kernel_size(k, joined(k, name, "TOKEN_STRIDE"), view.stride[token_axis]);
  kernel_size(k, joined(k, name, "OFFSET"), view.offset);
  for (int i = 0; i < 4; i++)
    kernel_size(k, arena_format(g->arena, "%s_STRIDE_%d", name, i), view.stride[i]);
}

// The macro NAME_AT gives the coordinates for `reader`: 0 on the axes that it is spread along.
static void define_mask(Kernel *k, const char *name, const char *reader, Node *mask, int lanes,
                        bool exists) {
  bool has_axis[4];
  for (int i = 0; i < 4; i++) has_axis[i] = exists && !sym_is(mask->shape.dim[i], 1);
  kernel_define(k, joined(k, name, "AT(i, j, m, n)"), "(i) * %d, (j) * %d, (m) * %d, (n) * %d",
                has_axis[0], has_axis[1], has_axis[2], has_axis[3]);
  kernel_reader(k, reader, mask, mask->shape, lanes);
}

static void define_masks(Kernel *k, Attention a) {
  Graph *g = k->g;
  int lanes = kernel_lanes(k, key_count(k), 2);
  for (int i = 3; a.mask && i < k->node->count; i++)
    if (sym_is(ir_dim(g, k->node->in[i], 3), 1)) lanes = 1;
  kernel_define(k, "MASKED", "%d", is_masked(a));
  kernel_define(k, "MASK_BY_KEY", "%d", !a.keep && (!a.mask || sym_is(ir_dim(g, a.mask, 2), 1)));
  kernel_define(k, "MASK_LANES", "%d", lanes);
  Shape group = shape_of_ints(g, (int64_t[]){1, 1, 1, lanes}, 4);
  define_mask(k, "MASK", "read_mask", a.mask ? a.mask : ir_full(g, F32, group, 0), lanes, a.mask);
  define_mask(k, "KEEP", "read_keep", a.keep ? a.keep : ir_full(g, BOOL, group, 1), lanes, a.keep);
}

// Gives the settings that plain attention has too.
static Attention define_cache(Kernel *k) {
  Graph *g = k->g;
  CachedAttention c = cached_attention_of_node(k->node);
  kernel_input(k, "POSITIONS", c.first);
  kernel_input(k, "LENGTHS", c.lengths);
  if (c.sinks) kernel_input(k, "SINKS", c.sinks);
  if (c.softcap > 0) kernel_float(k, "SOFTCAP", c.softcap);
  if (c.table) {
    kernel_input(k, "TABLE", c.table);
    kernel_size(k, "TABLE_WIDTH", ir_dim(g, c.table, 1));
    kernel_size(k, "PAGE", ir_dim(g, c.keys, 1));
  }
  return (Attention){.scale = c.scale, .causal = c.causal, .zero_rows = ZERO_MASKED_ROWS};
}

static void build_attention(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node;
  Attention a = is_cached(k) ? define_cache(k) : attention_of_node(node);
  int64_t window = is_cached(k) ? min64(node->attrs.cached_attention.window, MAX_DIMENSION) : 0;
  int lanes = kernel_lanes(k, node->shape.dim[3], 4);
  kernel_type(k, "T", node->dtype);
  kernel_size(k, "QUERIES", query_count(k));
  kernel_size(k, "HEADS", head_count(k));
  kernel_size(k, "KEYS", key_count(k));
  kernel_size(k, "PACK", packed_heads(k));
  kernel_size(k, "GROUP", sym_div(g, head_count(k), key_heads(k)));
  kernel_size(k, "WINDOW", sym_int(g, window));
  kernel_float(k, "SCALE", a.scale);
  kernel_define(k, "CACHED", "%d", is_cached(k));
  kernel_define(k, "HAS_WINDOW", "%d", window > 0);
  kernel_define(k, "CAUSAL", "%d", a.causal);
  kernel_define(k, "ZERO_MASKED_ROWS", "%d", a.zero_rows == ZERO_MASKED_ROWS);
  kernel_define(k, "ZERO_NAN_ROWS", "%d", a.zero_rows == ZERO_NAN_ROWS);
  kernel_define(k, "EXACT", "%d",
                node->dtype == F32 && k->target->options->precision == PRECISION_EXACT);
  kernel_define(k, "RESULT_LANES", "%d", lanes);
  define_operand(k, "QUERY", node->in[0], 1, sym_is(packed_heads(k), 1));
  define_operand(k, "KEY", node->in[1], key_axis(k), !is_paged(k));
  define_operand(k, "VALUE", node->in[2], key_axis(k), !is_paged(k));
  define_masks(k, a);
  kernel_writer(k, "write", node->shape, lanes);
  add_variants(k);
}

// Its queries are mostly rotated, which each block does as it reads its own.
static bool accepts_causal(const Target *target, Graph *g, Node *node) {
  return node->attrs.attention.causal && accepts(target, g, node);
}

const KernelOp attention_kernels[] = {
    {OP_ATTENTION, accepts_causal, build_attention, .read_often = 30, .has_epilogue = true},
    {OP_ATTENTION, accepts, build_attention, .read_often = 31, .has_epilogue = true},
    {OP_CACHED_ATTENTION, accepts, build_attention,
     .in_memory = 1 << CACHED_FIRST | 1 << CACHED_LENGTHS | 1 << CACHED_TABLE | 1 << CACHED_SINKS,
     .read_often = 6, .has_epilogue = true},
    {0},
};
