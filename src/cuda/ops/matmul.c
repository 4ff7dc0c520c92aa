// Matrix products of any type and layout, without tensor cores: what no other kernel takes.
#include "cuda/kernel.h"

enum { TILE = 64, THREADS = 256 };

static void build_matmul(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node;
  int rank = ir_rank(node);
  Sym *batches = shape_product(g, &node->shape, 0, rank - 2), *tile = sym_int(g, TILE);
  Sym *m = ir_dim(g, node, -2), *n = ir_dim(g, node, -1), *depth = ir_dim(g, node->in[0], -1);
  Shape left = node->shape, right = node->shape;
  left.dim[rank - 1] = right.dim[rank - 2] = depth;
  kernel_type(k, "T", node->dtype);
  kernel_size(k, "M", m);
  kernel_size(k, "N", n);
  kernel_size(k, "K", depth);
  kernel_reader(k, "read_left", ir_broadcast(g, node->in[0], left), SHAPE(batches, m, depth), 1);
  kernel_reader(k, "read_right", ir_broadcast(g, node->in[1], right), SHAPE(batches, depth, n), 1);
  kernel_writer(k, "write", SHAPE(batches, m, n), 1);
  Sym *tiles = sym_mul(g, sym_ceil_div(g, m, tile), sym_ceil_div(g, n, tile));
  kernel_variant(
      k, (Variant){.name = "matmul", .grid = {sym_mul(g, batches, tiles)}, .threads = THREADS});
}

const KernelOp matmul_kernels[] = {
    {OP_MATMUL, NULL, build_matmul, .read_often = 3, .has_epilogue = true},
    {0},
};
