// Matrix products.
#include "ir/fused.h"
#include "ir/quantized.h"

// A sum of outer products, so that memory stays that of the result. It serves any type.
static void add_outer_product(Graph *g, void *context, Node *index, Node **values) {
  const Node *node = context;
  Node *k = ir_unsqueeze(g, index, 0);
  Node *product = ir_mul(g, ir_cast(g, ir_gather(g, node->in[0], k, -1), values[0]->dtype),
                         ir_cast(g, ir_gather(g, node->in[1], k, -2), values[0]->dtype));
  values[0] = ir_add(g, values[0], product);
}

Node *decompose_matmul(Graph *g, Node *node) {
  Node *sum = ir_full(g, dtype_accumulator(node->dtype), node->shape, 0);
  ir_loop(g, ir_dim(g, node->in[0], -1), &sum, 1, 0, add_outer_product, node);
  return ir_cast(g, sum, node->dtype);
}

Node *ir_linear(Graph *g, Node *x, Node *weight, Node *bias) {
  if (ir_rank(weight) != 2) ir_fail(g, "the weight has shape %s", shape_text(g, &weight->shape));
  Node *product = ir_matmul(g, x, ir_move_axis(g, weight, 0, 1));
  if (bias) bias = ir_broadcast(g, ir_cast(g, bias, x->dtype), SHAPE(ir_dim(g, weight, 0)));
  if (shape_is_empty(&x->shape)) return bias ? ir_add(g, product, bias) : product;
  return ir_node(g, &(Node){.op = OP_LINEAR,
                            .dtype = x->dtype,
                            .shape = product->shape,
                            .count = bias ? 3 : 2,
                            .in = (Node *[]){x, weight, bias}});
}

Node *decompose_linear(Graph *g, Node *node) {
  Node *rows = ir_flatten(g, node->in[0], 0, ir_rank(node->in[0]) - 1);
  Node *product =
      ir_reshape(g, ir_matmul(g, rows, ir_move_axis(g, node->in[1], 0, 1)), node->shape);
  return node->count > 2 ? ir_add(g, product, node->in[2]) : product;
}

Node *ir_integer_linear(Graph *g, Node *x, Node *weight) {
  if (dtype_bits(x->dtype) != 8 || dtype_bits(weight->dtype) != 8 || ir_rank(weight) != 2)
    ir_fail(g, "cannot multiply %s by %s %s", dtype_name(x->dtype), dtype_name(weight->dtype),
            shape_text(g, &weight->shape));
  Node *product = ir_matmul(g, ir_cast(g, x, I32), ir_move_axis(g, ir_cast(g, weight, I32), 0, 1));
  if (shape_is_empty(&x->shape)) return product;
  return ir_node(g, &(Node){.op = OP_INTEGER_LINEAR,
                            .dtype = I32,
                            .shape = product->shape,
                            .count = 2,
                            .in = (Node *[]){x, weight}});
}

// [rows, k] as floats [runs, rows, run].
static Node *in_runs(Graph *g, Node *x, Sym *run) {
  x = ir_cast(g, ir_flatten(g, x, 0, ir_rank(x) - 1), F32);
  Sym *depth = ir_dim(g, x, 1), *runs = sym_ceil_div(g, depth, run);
  x = ir_pad(g, x, 1, sym_int(g, 0), sym_sub(g, sym_mul(g, runs, run), depth), NULL);
  return ir_move_axis(g, ir_reshape(g, x, SHAPE(ir_dim(g, x, 0), runs, run)), 1, 0);
}

Node *decompose_integer_linear(Graph *g, Node *node) {
  Sym *run = sym_min(g, ir_dim(g, node->in[1], 1), sym_int(g, EXACT_FLOAT_RUN));
  Node *sums = ir_matmul(g, in_runs(g, node->in[0], run),
                         ir_move_axis(g, in_runs(g, node->in[1], run), 1, 2));
  return ir_reshape(g, ir_reduce(g, OP_ADD, ir_cast(g, sums, I32), axis_bit(0)), node->shape);
}
