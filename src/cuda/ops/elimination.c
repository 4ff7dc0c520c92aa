// Inverses and determinants of matrices that fit in shared memory, with a block for each.
//
// Floor: two barriers for each column, about 0.2 us. As a loop, a column is five launches.
#include "cuda/kernel.h"

enum { FEW_ROWS = 8, MOST_ROWS = 64 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target;
  return !guard_less(g, sym_int(g, MOST_ROWS), ir_dim(g, node->in[0], 1));
}

static void add_variant(Kernel *k, Sym *condition, int rows, int threads) {
  Graph *g = k->g;
  const char *defines =
      arena_format(g->arena, "constexpr int MOST_ROWS = %d, THREADS = %d;\n", rows, threads);
  kernel_variant(k, (Variant){condition,
                              "eliminate",
                              defines,
                              {ir_dim(g, k->node, 0)},
                              threads,
                              rows * (2 * rows + 1) * dtype_size(k->node->dtype)});
}

static void build_eliminate(Kernel *k) {
  Graph *g = k->g;
  Node *a = k->node->in[0];
  kernel_type(k, "T", a->dtype);
  kernel_size(k, "N", ir_dim(g, a, 1));
  kernel_define(k, "INVERTS", "%d", (int)k->node->attrs.eliminate.inverts);
  kernel_reader(k, "read", a, a->shape, 1);
  kernel_writer(k, "write", k->node->shape, 1);
  add_variant(k, sym_less(g, ir_dim(g, a, 1), sym_int(g, FEW_ROWS + 1)), FEW_ROWS, 32);
  add_variant(k, NULL, MOST_ROWS, 256);
}

const KernelOp elimination_kernels[] = {
    {OP_ELIMINATE, accepts, build_eliminate, .has_epilogue = true},
    {0},
};
