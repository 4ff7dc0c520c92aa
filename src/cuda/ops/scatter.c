// Writing rows by index, in place.
#include "cuda/kernel.h"

enum { THREADS = 256, MANY_GROUPS = 1 << 19 };

static void build_scatter(Kernel *k) {
  Graph *g = k->g;
  Node *indices = k->node->in[1], *updates = k->node->in[2];
  Sym *width = shape_product(g, &updates->shape, 1, ir_rank(updates));
  int lanes = kernel_lanes(k, width, (int)min64(8, 16 / dtype_size(updates->dtype)));
  Sym *size = sym_div(g, ir_size(g, updates), sym_int(g, lanes));
  kernel_type(k, "T", updates->dtype);
  kernel_size(k, "SIZE", size);
  kernel_size(k, "WIDTH", sym_div(g, width, sym_int(g, lanes)));
  kernel_define(k, "LANES", "%d", lanes);
  Op combine = k->node->attrs.scatter.combine;
  if (combine != SCATTER_REPLACE) kernel_define(k, "COMBINE", "op_%s", op_info[combine].name);
  kernel_output(k, "OUTPUT");
  kernel_reader(k, "read_index", ir_cast(g, indices, I64), indices->shape, 1);
  kernel_reader(k, "read_update", updates, SHAPE(ir_size(g, updates)), lanes);
  for (int own = 1; own <= 4; own *= 4)
    kernel_variant(k, (Variant){own == 1 ? sym_less(g, size, sym_int(g, MANY_GROUPS)) : NULL,
                                "scatter",
                                arena_format(g->arena, "constexpr int THREADS = %d, OWN = %d;\n",
                                             THREADS, own),
                                {sym_ceil_div(g, size, sym_int(g, (int64_t)THREADS * own))},
                                THREADS});
}

const KernelOp scatter_kernels[] = {
    {OP_SCATTER, NULL, build_scatter},
    {0},
};
