// Attention in one kernel, with no matrix of scores in memory.
//
// Floor for one short sequence: one launch and one trip to L2, about 1.3 us. There the warps of a
// block share 16 queries and split the keys (kernels/attention.cu). For a batch of short sequences
// it is one pass over the operands and the result; for long ones, 256 cycles of a multiprocessor
// for each 64 x 64 scores, in exponentials and, at head size 64, also in products. Half precision
// then goes through shared memory (kernels/attention_tiles.cu).
#include "cuda/strided.h"

enum { MOST_HEAD_SIZE = 256, WARP_QUERIES = 16, TILE_KEYS = 64, MOST_SPLITS = 6 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target;
  if (node->dtype == F64) return false;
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

static void add_direct(Kernel *k, Sym *condition, int warps, int key_warps, int run,
                       bool is_one_run) {
  int columns = (int)align_up(value_size(k), 128 / dtype_size(k->node->dtype));
  int warp_bytes = WARP_QUERIES * (columns + 4) * (int)sizeof(float);
  while (warps * warp_bytes > k->target->gpu->shared_bytes) warps /= 2;
  key_warps = (int)min64(key_warps, warps);
  if (is_one_run) {
    Sym *fits = sym_less(k->g, key_count(k), sym_int(k->g, key_warps * run + 1));
    condition = condition ? sym_mul(k->g, condition, fits) : fits;
  }
  const char *defines = arena_format(
      k->g->arena, "constexpr int WARPS = %d, KEY_WARPS = %d, RUN = %d, ONE_RUN = %d;\n", warps,
      key_warps, run, is_one_run);
  kernel_variant(k, (Variant){condition,
                              "attention",
                              defines,
                              {block_count(k, WARP_QUERIES * warps / key_warps)},
                              32 * warps,
                              warps * warp_bytes});
}

static void add_tiles(Kernel *k, Sym *condition) {
  Graph *g = k->g;
  const Gpu *gpu = k->target->gpu;
  int key_bytes = 2 * (int)align_up(head_size(k), 32);
  int value_bytes = 2 * (int)align_up(value_size(k), 32);
  int widest = (int)max64(key_bytes, value_bytes) / 2;
  int warps = widest == 64 ? 4 : 8, rows = WARP_QUERIES * warps,
      stages = widest == 64 || widest > 128 ? 2 : 3;
  int bytes = (int)max64(rows * key_bytes + stages * TILE_KEYS * (key_bytes + value_bytes),
                         rows * (2 * value_bytes + 32));
  if (bytes > gpu->shared_bytes) return;
  int resident = widest > 64 ? 1 : 16 / warps;
  bool has_warpgroups = gpu->architecture == 90;
  Sym *blocks = block_count(k, rows);
  Variant variant = {.name = "attention_tiles",
                     .defines = arena_format(
                         g->arena,
                         "constexpr int WARPS = %d, STAGES = %d, RESIDENT = %d, MOST_SPLITS = %d;\n"
                         "#define WARPGROUPS %d\n",
                         warps, stages, resident, MOST_SPLITS, has_warpgroups),
                     .threads = 32 * warps,
                     .shared_bytes = bytes};
  // A cluster splits the keys, if all blocks still run at once and each gets a few tiles.
  for (int splits = has_warpgroups ? MOST_SPLITS : 1; splits; splits--) {
    Sym *fits = sym_less(g, blocks, sym_int(g, resident * gpu->multiprocessors / splits + 1));
    Sym *pays = sym_mul(g, fits, exceeds(k, key_count(k), (int64_t)2 * TILE_KEYS * splits));
    variant.condition = splits > 1 ? sym_mul(g, condition, pays) : condition;
    variant.grid[0] = blocks;
    variant.grid[1] = sym_int(g, splits);
    variant.cluster[0] = variant.cluster[2] = splits > 1;
    variant.cluster[1] = splits;
    kernel_variant(k, variant);
  }
}

static void add_variants(Kernel *k) {
  Graph *g = k->g;
  int processors = k->target->gpu->multiprocessors;
  Sym *warps = block_count(k, WARP_QUERIES);
  bool is_wide = max64(head_size(k), value_size(k)) > 64;
  if (k->node->dtype == F32) {
    add_direct(k, exceeds(k, warps, (int64_t)8 * processors), 4, 1, 16, false);
    add_direct(k, exceeds(k, warps, (int64_t)2 * processors), 4, 2, is_wide ? 16 : 32, false);
    if (!is_wide) add_direct(k, NULL, 8, 8, 16, true);
  } else {
    add_tiles(
        k, sym_max(g, exceeds(k, warps, (int64_t)4 * processors), exceeds(k, key_count(k), 128)));
    if (!is_wide) add_direct(k, NULL, 4, 4, 32, true);
  }
  add_direct(k, NULL, 8, 8, 16, false);
}

// NAME_SIZE, read_NAME and so on, for the macro OPERAND.
static void define_operand(Kernel *k, const char *name, Node *node) {
  Graph *g = k->g;
  Sym *size = ir_dim(g, node, 3), *zero = sym_int(g, 0);
  int lanes = kernel_lanes(k, size, 16 / dtype_size(node->dtype));
  Strided view;
  bool is_view = find_strides(k, node, &view) && strided_has_pieces(g, node, &view);
  kernel_define(k, arena_format(g->arena, "%s_SIZE", name), "%d", (int)size->value);
  kernel_define(k, arena_format(g->arena, "%s_LANES", name), "%d", lanes);
  kernel_define(k, arena_format(g->arena, "%s_IS_VIEW", name), "%d", is_view);
  kernel_reader(k, arena_format(g->arena, "read_%s", name), node, node->shape, lanes);
  if (is_view) kernel_buffer(k, name, node->dtype, buffer_of(k->s, view.source));
  if (!is_view) kernel_define(k, name, "((const T *)nullptr)");
  kernel_size(k, arena_format(g->arena, "%s_OFFSET", name), is_view ? view.offset : zero);
  for (int i = 0; i < 3; i++)
    kernel_size(k, arena_format(g->arena, "%s_STRIDE_%d", name, i),
                is_view ? view.stride[i] : zero);
}

static void define_masks(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node;
  Sym *const *dim = node->shape.dim;
  Shape scores = SHAPE(dim[0], dim[2], dim[1], key_count(k));
  Node *mask = node->count > 3 ? ir_cast(g, node->in[3], F32) : ir_float(g, F32, 0);
  Node *keep = node->count > 4 ? node->in[4] : ir_int(g, BOOL, 1);
  int lanes = kernel_lanes(k, key_count(k), 2);
  // Without a mask, the largest score is looked for before scaling.
  kernel_define(k, "MASKED", "%d", node->count > 3 || !((float)node->attrs.attention.scale > 0));
  kernel_define(k, "MASK_BY_KEY", "%d",
                node->count < 4 || (node->count == 4 && sym_is(ir_dim(g, mask, 2), 1)));
  kernel_define(k, "MASK_LANES", "%d", lanes);
  kernel_reader(k, "read_mask", ir_broadcast(g, mask, scores), scores, lanes);
  kernel_reader(k, "read_keep", ir_broadcast(g, keep, scores), scores, lanes);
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
