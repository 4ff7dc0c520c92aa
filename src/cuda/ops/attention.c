// Attention in one kernel, with no matrix of scores in memory.
//
// Floor for one short sequence: one launch and two trips to L2. There the warps of a block share 16
// queries and split the keys; with enough queries to fill the GPU, each warp takes its own.
#include "cuda/kernel.h"

enum { WARPS = 4, QUERIES_PER_WARP = 16, MOST_HEAD_SIZE = 128, LANES = 4 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target;
  for (int i = 1; i <= 2; i++) {
    Sym *size = ir_dim(g, node->in[i], 3);
    if (!sym_is_constant(size) || size->value % LANES || size->value > MOST_HEAD_SIZE) return false;
  }
  return node->dtype != F64;
}

static void add_variant(Kernel *k, int key_warps, bool is_last) {
  Graph *g = k->g;
  Sym *const *dim = k->node->shape.dim;
  Sym *tiles = sym_ceil_div(g, dim[1], sym_int(g, (int64_t)QUERIES_PER_WARP * WARPS / key_warps));
  Sym *blocks = sym_mul(g, sym_mul(g, dim[0], dim[2]), tiles);
  kernel_variant(
      k,
      (Variant){
          is_last ? NULL : sym_less(g, sym_int(g, k->target->gpu->multiprocessors), blocks),
          "attention",
          arena_format(g->arena, "constexpr int WARPS = %d, KEY_WARPS = %d;\n", WARPS, key_warps),
          {blocks},
          32 * WARPS});
}

static void build_attention(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node, *query = node->in[0], *key = node->in[1], *value = node->in[2];
  Sym *const *dim = node->shape.dim;
  Shape scores = SHAPE(dim[0], dim[2], dim[1], ir_dim(g, key, 1));
  kernel_size(k, "QUERIES", dim[1]);
  kernel_size(k, "HEADS", dim[2]);
  kernel_size(k, "KEYS", ir_dim(g, key, 1));
  kernel_size(k, "GROUP", sym_div(g, dim[2], ir_dim(g, key, 2)));
  kernel_size(k, "HEAD_SIZE", ir_dim(g, key, 3));
  kernel_size(k, "VALUE_SIZE", dim[3]);
  kernel_float(k, "SCALE", node->attrs.attention.scale);
  kernel_define(k, "CAUSAL", "%d", (int)node->attrs.attention.causal);
  kernel_define(k, "ZERO_MASKED_ROWS", "%d", node->attrs.attention.zero_rows == ZERO_MASKED_ROWS);
  kernel_define(k, "ZERO_NAN_ROWS", "%d", node->attrs.attention.zero_rows == ZERO_NAN_ROWS);
  kernel_define(k, "EXACT", "%d",
                node->dtype == F32 && k->target->options->precision == PRECISION_EXACT);
  kernel_reader(k, "read_query", query, query->shape, LANES);
  kernel_reader(k, "read_key", key, key->shape, LANES);
  kernel_reader(k, "read_value", value, value->shape, LANES);
  Node *mask = node->count > 3 ? ir_cast(g, node->in[3], F32) : ir_float(g, F32, 0);
  kernel_reader(k, "read_mask", ir_broadcast(g, mask, scores), scores, 1);
  kernel_writer(k, "write", node->shape, LANES);
  add_variant(k, 1, false);
  add_variant(k, WARPS, true);
}

const KernelOp attention_kernels[] = {
    {OP_ATTENTION, accepts, build_attention, .read_often = 15, .has_epilogue = true},
    {0},
};
