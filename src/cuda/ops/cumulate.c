// Running sums, products and extremes.
#include "cuda/kernel.h"

// A thread walks a line alone if the line is short, or there are enough lines to fill the GPU.
enum { SHORT_LENGTH = 17, MANY_LINES = 16384, LONG_LENGTH = 2048 };

static void add_variant(Kernel *k, Sym *condition, bool by_block, int threads, Sym *lines) {
  Graph *g = k->g;
  kernel_variant(k, (Variant){condition,
                              "cumulate",
                              arena_format(g->arena, "#define BY_BLOCK %d\n#define THREADS %d\n",
                                           by_block, threads),
                              {by_block ? lines : sym_ceil_div(g, lines, sym_int(g, threads))},
                              threads});
}

static void build_cumulate(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node;
  int axis = (int)node->attrs.cumulate.axis;
  Op combine = node->attrs.cumulate.combine;
  Sym *outer = shape_product(g, &node->shape, 0, axis),
      *inner = shape_product(g, &node->shape, axis + 1, ir_rank(node));
  Sym *length = ir_dim(g, node, axis), *lines = sym_mul(g, outer, inner);
  kernel_type(k, "T", node->dtype);
  kernel_size(k, "LINES", lines);
  kernel_size(k, "LENGTH", length);
  kernel_size(k, "INNER", inner);
  kernel_define(k, "COMBINE", "op_%s", op_info[combine].name);
  kernel_define(k, "REVERSE", "%d", (int)node->attrs.cumulate.reverse);
  kernel_define(k, "EXCLUSIVE", "%d", (int)node->attrs.cumulate.exclusive);
  kernel_reader(k, "read_identity",
                ir_scalar(g, node->dtype, scalar_identity(combine, node->dtype)),
                SHAPE(sym_int(g, 1)), 1);
  kernel_reader(k, "read", node->in[0], SHAPE(outer, length, inner), 1);
  kernel_writer(k, "write", SHAPE(outer, length, inner), 1);
  Sym *many_lines = sym_is(inner, 1) ? sym_int(g, 0) : sym_less(g, sym_int(g, MANY_LINES), lines);
  add_variant(k, sym_max(g, sym_less(g, length, sym_int(g, SHORT_LENGTH)), many_lines), false, 128,
              lines);
  add_variant(k, sym_less(g, length, sym_int(g, LONG_LENGTH)), true, 128, lines);
  add_variant(k, NULL, true, 1024, lines);
}

const KernelOp cumulate_kernels[] = {
    {OP_CUMULATE, NULL, build_cumulate, .has_epilogue = true},
    {0},
};
