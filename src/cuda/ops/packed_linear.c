// A few rows times a packed weight, with the bias and any elementwise epilogue.
//
// Floor: one pass over the packed weight, the first part of which loads while the kernel before is
// still running. More rows take the decomposition, whose product runs on tensor cores.
#include "cuda/kernel.h"
#include "ir/packed.h"

enum { MOST_ROWS = 16, ROWS_OF_A_WARP = 4, WARPS = 4, WIDEST_LOAD = 16 };

static Sym *row_count(Graph *g, const Node *node) {
  return shape_product(g, &node->shape, 0, ir_rank(node) - 1);
}

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target;
  return dtype_accumulator(node->dtype) == F32 &&
         !guard_less(g, sym_int(g, MOST_ROWS), row_count(g, node));
}

static void build_packed_linear(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node, *bias = packed_bias(node);
  PackedWeight w = packed_weight(node);
  Sym *m = row_count(g, node), *n = ir_dim(g, node, -1), *depth = ir_dim(g, node->in[0], -1);
  int piece_bytes = kernel_lanes(k, sym_int(g, w.block * w.bits / 8), WIDEST_LOAD);
  int rows = guard_is(g, m, 1) ? 1 : ROWS_OF_A_WARP;
  kernel_type(k, "T", node->dtype);
  kernel_size(k, "M", m);
  kernel_size(k, "N", n);
  kernel_size(k, "K", depth);
  kernel_size(k, "BLOCKS", ir_dim(g, w.scales, 1));
  kernel_size(k, "PIECES_OF_A_BLOCK", sym_int(g, w.block * w.bits / 8 / piece_bytes));
  kernel_define(k, "PIECE_WORDS", "%d", piece_bytes / 4);
  kernel_define(k, "BITS", "%d", (int)w.bits);
  kernel_define(k, "ROWS", "%d", rows);
  kernel_define(k, "WARPS", "%d", WARPS);
  kernel_define(k, "LANES", "%d", kernel_lanes(k, depth, WIDEST_LOAD / dtype_size(node->dtype)));
  kernel_define(k, "CONSTANT_WEIGHTS", "%d",
                kernel_is_constant(k, w.bytes) && kernel_is_constant(k, w.scales) &&
                    (!w.zeros || kernel_is_constant(k, w.zeros)));
  kernel_input(k, "INPUT", node->in[0]);
  kernel_input(k, "WEIGHT", w.bytes);
  kernel_input(k, "SCALES", w.scales);
  if (w.zeros) kernel_input(k, w.zeros->dtype == U8 ? "PACKED_ZEROS" : "FLOAT_ZEROS", w.zeros);
  kernel_reader(k, "read_bias", bias ? bias : ir_full(g, node->dtype, SHAPE(n), 0), SHAPE(n), 1);
  kernel_writer(k, "write", SHAPE(m, n), 1);
  kernel_variant(k, (Variant){.name = "packed_linear",
                              .grid = {sym_ceil_div(g, n, sym_int(g, WARPS)),
                                       sym_ceil_div(g, m, sym_int(g, rows))},
                              .threads = 32 * WARPS});
}

const KernelOp packed_linear_kernels[] = {
    {OP_PACKED_LINEAR, accepts, build_packed_linear, .in_memory = 31, .has_epilogue = true},
    {0},
};
