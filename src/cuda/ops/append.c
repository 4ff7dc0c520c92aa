// New keys and values into their caches, in place and in one launch.
//
// Floor: one pass over the new rows.
#include "cuda/decoding.h"
#include "cuda/kernel.h"

enum { THREADS = 256, INDICES = 2, NEW_ROWS };  // the last two are operands

static void build_append(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node, *indices = node->in[INDICES], *rows = node->in[NEW_ROWS];
  define_caches(k, node->in, 0);
  Sym *width = shape_product(g, &rows->shape, 1, ir_rank(rows));
  int lanes = kernel_lanes(k, width, 16 / dtype_size(rows->dtype));
  Sym *groups = sym_div(g, ir_size(g, rows), sym_int(g, lanes));
  kernel_type(k, "T", rows->dtype);
  kernel_note_size(k, ir_size(g, node->in[0]));
  kernel_size(k, "GROUPS", groups);
  kernel_size(k, "WIDTH", sym_div(g, width, sym_int(g, lanes)));
  kernel_define(k, "LANES", "%d", lanes);
  kernel_reader(k, "read_index", ir_cast(g, indices, I64), indices->shape, 1);
  for (int i = 0; i < 2; i++)
    kernel_reader(k, i ? "read_value" : "read_key", node->in[NEW_ROWS + i], SHAPE(ir_size(g, rows)),
                  lanes);
  kernel_variant(k, (Variant){.name = "append",
                              .grid = {sym_ceil_div(g, groups, sym_int(g, THREADS))},
                              .threads = THREADS});
}

const KernelOp append_kernels[] = {
    {OP_APPEND, NULL, build_append},
    {0},
};
