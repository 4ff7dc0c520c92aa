// Reductions over any axes.
#include "cuda/kernel.h"

enum { THREADS = 256 };

static void add_variant(Kernel *k, Sym *condition, Sym *outputs, int parts) {
  kernel_variant(k, (Variant){condition,
                              "reduce",
                              arena_format(k->g->arena, "#define PARTS %d\n", parts),
                              {sym_ceil_div(k->g, outputs, sym_int(k->g, THREADS / parts))},
                              THREADS});
}

static void build_reduce(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node, *x = node->in[0];
  int64_t perm[MAX_RANK] = {0}, axes = node->attrs.reduce.axes;
  int count = 0, innermost = 0;
  for (int reduced = 0; reduced < 2; reduced++)
    for (int i = 0; i < ir_rank(x); i++)
      if ((axes >> i & 1) == reduced) perm[count++] = i;
  for (int i = 0; i < ir_rank(x); i++) innermost = sym_is(x->shape.dim[i], 1) ? innermost : i;
  bool across_rows = !(axes >> innermost & 1);
  Sym *outputs = ir_size(g, node), *length = sym_div(g, ir_size(g, x), outputs);
  kernel_type(k, "T", node->dtype);
  kernel_size(k, "OUTPUTS", outputs);
  kernel_size(k, "LENGTH", length);
  kernel_define(k, "THREADS", "%d", THREADS);
  kernel_define(k, "ACROSS_ROWS", "%d", across_rows);
  kernel_define(k, "COMBINE", "op_%s", op_info[node->attrs.reduce.combine].name);
  kernel_reader(k, "read", ir_transpose(g, x, perm), SHAPE(outputs, length), 1);
  kernel_writer(k, "write", SHAPE(outputs), 1);
  add_variant(k, sym_less(g, length, sym_int(g, 32)), outputs, 1);
  add_variant(k, sym_less(g, length, sym_int(g, 2048)), outputs, across_rows ? 8 : 32);
  add_variant(k, NULL, outputs, across_rows ? 32 : THREADS);
}

const KernelOp reduce_kernels[] = {
    {OP_REDUCE, NULL, build_reduce, .has_epilogue = true},
    {0},
};
