// Attention in one kernel, with no matrix of scores in memory.
//
// Floor for one short sequence: one launch and one trip to L2, about 1.3 us. There the warps of a
// block share 16 queries and split the keys. For a batch of short sequences it is one pass over the
// operands and the result. For long ones it is 256 cycles of a multiprocessor for each 64 x 64
// scores: in exponentials and, at head size 64, also in products.
#include "cuda/strided.h"

enum { MOST_HEAD_SIZE = 256, WARP_QUERIES = 16 };
enum { TILE_KEYS = 64, MOST_SPLITS = 4, LONG_KEYS = 256 };  // of kernels/attention_hopper.cu
// Half of what a multiprocessor of Hopper has, so that the next kernel can start beside this one.
enum { HALF_OF_SHARED = 113 * 1024 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target;
  if (node->dtype == F64 || (node->count > 3 && node->in[3]->dtype == F64)) return false;
  for (int i = 1; i <= 2; i++) {
    Sym *size = ir_dim(g, node->in[i], 3);
    if (guard_less(g, sym_int(g, MOST_HEAD_SIZE), size)) return false;
    guard_value(g, size);
  }
  return true;
}

static int head_size(const Kernel *k) { return (int)k->node->in[1]->shape.dim[3]->value; }
static int value_size(const Kernel *k) { return (int)k->node->shape.dim[3]->value; }
static Sym *key_count(const Kernel *k) { return k->node->in[1]->shape.dim[1]; }

static Sym *block_count(Kernel *k, int queries) {
  Graph *g = k->g;
  Sym *const *dim = k->node->shape.dim;
  return sym_mul(g, sym_mul(g, dim[0], dim[2]), sym_ceil_div(g, dim[1], sym_int(g, queries)));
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

static void add_warpgroups(Kernel *k, Sym *condition, int widest) {
  Graph *g = k->g;
  int warps = widest > 64 ? 8 : 4, resident = widest > 64 ? 1 : 4;
  int stages = widest > 64 && widest <= 128 ? 3 : 2;
  Sym *blocks = block_count(k, WARP_QUERIES * warps);
  Variant variant = {
      .name = "attention_hopper",
      .defines = arena_format(
          g->arena, "constexpr int WARPS = %d, STAGES = %d, RESIDENT = %d, MOST_SPLITS = %d;\n",
          warps, stages, resident, MOST_SPLITS),
      .grid = {blocks},
      .threads = 32 * warps,
      .shared_bytes = shared_bytes(k, warps, WARP_QUERIES * warps, stages * TILE_KEYS)};
  // A cluster splits the keys, if all blocks still run at once and each gets a few tiles.
  for (int splits = MOST_SPLITS; splits; splits--) {
    Sym *pays = sym_mul(g, within(k, blocks, resident * k->target->gpu->multiprocessors / splits),
                        exceeds(k, key_count(k), (int64_t)2 * TILE_KEYS * splits));
    variant.condition = splits > 1 ? sym_mul(g, condition, pays) : condition;
    variant.grid[1] = sym_int(g, splits);
    variant.cluster[0] = variant.cluster[2] = splits > 1;
    variant.cluster[1] = splits;
    kernel_variant(k, variant);
  }
}

static void add_variants(Kernel *k) {
  const Gpu *gpu = k->target->gpu;
  int widest = (int)max64(head_size(k), value_size(k));
  Sym *always = sym_int(k->g, 1);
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
static void define_operand(Kernel *k, const char *name, Node *node) {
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

static void define_masks(Kernel *k) {
  Graph *g = k->g;
  Attention a = attention_of_node(k->node);
  int lanes = kernel_lanes(k, key_count(k), 2);
  for (int i = 3; i < k->node->count; i++)
    if (sym_is(ir_dim(g, k->node->in[i], 3), 1)) lanes = 1;
  // Without a mask, the largest score is looked for before scaling.
  kernel_define(k, "MASKED", "%d", a.mask || !((float)a.scale > 0));
  kernel_define(k, "MASK_BY_KEY", "%d", !a.keep && (!a.mask || sym_is(ir_dim(g, a.mask, 2), 1)));
  kernel_define(k, "MASK_LANES", "%d", lanes);
  Shape group = shape_of_ints(g, (int64_t[]){1, 1, 1, lanes}, 4);
  define_mask(k, "MASK", "read_mask", a.mask ? a.mask : ir_full(g, F32, group, 0), lanes, a.mask);
  define_mask(k, "KEEP", "read_keep", a.keep ? a.keep : ir_full(g, BOOL, group, 1), lanes, a.keep);
}

static void build_attention(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node;
  Sym *const *dim = node->shape.dim;
  int lanes = kernel_lanes(k, dim[3], 4);
  kernel_type(k, "T", node->dtype);
  kernel_size(k, "QUERIES", dim[1]);
  kernel_size(k, "HEADS", dim[2]);
  kernel_size(k, "KEYS", key_count(k));
  kernel_size(k, "GROUP", sym_div(g, dim[2], ir_dim(g, node->in[1], 2)));
  kernel_float(k, "SCALE", node->attrs.attention.scale);
  kernel_define(k, "CAUSAL", "%d", (int)node->attrs.attention.causal);
  kernel_define(k, "ZERO_MASKED_ROWS", "%d", node->attrs.attention.zero_rows == ZERO_MASKED_ROWS);
  kernel_define(k, "ZERO_NAN_ROWS", "%d", node->attrs.attention.zero_rows == ZERO_NAN_ROWS);
  kernel_define(k, "EXACT", "%d",
                node->dtype == F32 && k->target->options->precision == PRECISION_EXACT);
  kernel_define(k, "RESULT_LANES", "%d", lanes);
  define_operand(k, "QUERY", node->in[0]);
  define_operand(k, "KEY", node->in[1]);
  define_operand(k, "VALUE", node->in[2]);
  define_masks(k);
  kernel_writer(k, "write", node->shape, lanes);
  add_variants(k);
}

const KernelOp attention_kernels[] = {
    {OP_ATTENTION, accepts, build_attention, .read_often = 31, .has_epilogue = true},
    {0},
};
