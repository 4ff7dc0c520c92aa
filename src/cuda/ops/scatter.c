// Writing rows by index, in place.
#include "cuda/kernel.h"

enum { THREADS = 256 };

static void build_scatter(Kernel *k) {
  Graph *g = k->g;
  Node *indices = k->node->in[1], *updates = k->node->in[2];
  Sym *size = ir_size(g, updates);
  kernel_type(k, "T", updates->dtype);
  kernel_size(k, "SIZE", size);
  kernel_size(k, "WIDTH", shape_product(g, &updates->shape, 1, ir_rank(updates)));
  Op combine = k->node->attrs.scatter.combine;
  if (combine != SCATTER_REPLACE) kernel_define(k, "COMBINE", "op_%s", op_info[combine].name);
  kernel_output(k, "OUTPUT");
  kernel_reader(k, "read_index", ir_cast(g, indices, I64), indices->shape, 1);
  kernel_reader(k, "read_update", updates, SHAPE(size), 1);
  kernel_variant(k, (Variant){.name = "scatter",
                              .grid = {sym_ceil_div(g, size, sym_int(g, THREADS))},
                              .threads = THREADS});
}

const KernelOp scatter_kernels[] = {
    {OP_SCATTER, NULL, build_scatter},
    {0},
};
