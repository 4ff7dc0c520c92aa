// Attention in one kernel, with no matrix of scores in memory. A cache is read where it lies, as
// far as it is filled. cuda/attention_tiling.c chooses among the kernels.
//
// Floor for one short sequence: one launch and one trip to L2, about 1.3 us. For a batch of short
// sequences it is one pass over the operands and the result. For long ones it is 256 cycles of a
// multiprocessor for each 64 x 64 scores: in exponentials and, at head size 64, also in products.
#include "cuda/attention_tiling.h"
#include "cuda/strided.h"
#include "ir/cached_attention.h"

enum { MOST_HEAD_SIZE = 256 };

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
  kernel_define(k, "REPLACES(mask)", a.replaces ? "((mask) < %gf)" : "false", REPLACING_MASK);
  kernel_define(k, "MASK_LANES", "%d", lanes);
  Shape group = shape_of_ints(g, (int64_t[]){1, 1, 1, lanes}, 4);
  define_mask(k, "MASK", "read_mask", a.mask ? a.mask : ir_full(g, F32, group, 0), lanes, a.mask);
  define_mask(k, "KEEP", "read_keep", a.keep ? a.keep : ir_full(g, BOOL, group, 1), lanes, a.keep);
}

static bool is_complete(const Scheduler *s, const Buffer *buffer, const Progress *progress) {
  return !buffer || !buffer->written ||
         buffer->written <= progress->steps[s->schedule->steps.items[buffer->written - 1]->track];
}

// Whether the operands so far may be read while the caches are being appended to. That kernel lets
// this one start only once all that it follows has finished.
static bool precedes_append(Kernel *k) {
  Node *keys = dense_source(k->g, k->node->in[1], &(Sym *){0});
  if (!is_cached(k) || keys->op != OP_PICK || keys->in[0]->op != OP_APPEND) return false;
  const Step *append = k->s->schedule->steps.items[buffer_of(k->s, keys)->written - 1];
  FOR_EACH (operand, k->step->operands)
    if (!is_complete(k->s, operand->buffer, &append->after)) return false;
  return true;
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
  int piece_lanes = kernel_lanes(k, node->shape.dim[3], 16 / dtype_size(node->dtype));
  Sym *pack = packed_heads(k), *heads = sym_div(g, node->shape.dim[2], pack);
  AttentionWork work = {.heads = sym_mul(g, node->shape.dim[0], heads),
                        .queries = sym_mul(g, node->shape.dim[1], pack),
                        .keys = key_count(k),
                        .tokens = node->shape.dim[1],
                        .dtype = node->dtype,
                        .head_size = (int)ir_dim(g, node->in[1], 3)->value,
                        .value_size = (int)node->shape.dim[3]->value,
                        .is_cached = is_cached(k),
                        .is_causal = a.causal,
                        .is_masked = is_masked(a) || window || is_paged(k)};
  kernel_type(k, "T", node->dtype);
  kernel_size(k, "QUERIES", work.queries);
  kernel_size(k, "HEADS", heads);
  kernel_size(k, "KEYS", work.keys);
  kernel_size(k, "PACK", pack);
  kernel_size(k, "GROUP", sym_div(g, heads, key_heads(k)));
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
  kernel_define(k, "PIECE_LANES", "%d", piece_lanes);
  define_operand(k, "QUERY", node->in[0], 1, sym_is(pack, 1));
  kernel_define(k, "QUERIES_ARE_EARLY", "%d", precedes_append(k));
  define_operand(k, "KEY", node->in[1], key_axis(k), !is_paged(k));
  define_operand(k, "VALUE", node->in[2], key_axis(k), !is_paged(k));
  define_masks(k, a);
  kernel_writer(k, "write", node->shape, lanes);
  kernel_writer(k, "write_piece", node->shape, piece_lanes);
  add_attention_variants(k, &work);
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
