// Products and convolutions of bytes. Zero points come in as corrections, which leaves the product
// itself on raw bytes:  sum (a - p)(b - q) = sum a b - q sum a - p sum (b - q).
#include "ir/fused_conv.h"
#include "ir/quantized.h"

// Axis `axis` of floats in two, padded with zeros: [.., runs, run, ..].
static Node *in_runs(Graph *g, Node *x, int axis, Sym *run) {
  Sym *depth = ir_dim(g, x, axis), *runs = sym_ceil_div(g, depth, run);
  x = ir_pad(g, x, axis, sym_int(g, 0), sym_sub(g, sym_mul(g, runs, run), depth), NULL);
  return ir_windows(g, x, axis, runs, run, run, sym_int(g, 1));
}

// For stacks of matrices, which OP_INTEGER_LINEAR does not take.
static Node *product_in_runs(Graph *g, Node *a, Node *b) {
  Node *whole = ir_matmul(g, a, b);
  Sym *run = sym_int(g, EXACT_FLOAT_RUN);
  if (!guard_less(g, run, ir_dim(g, a, -1))) return ir_cast(g, whole, I32);
  if (ir_rank(a) == 1) a = ir_unsqueeze(g, a, 0);
  if (ir_rank(b) == 1) b = ir_unsqueeze(g, b, 1);
  Node *sums =
      ir_matmul(g, ir_move_axis(g, in_runs(g, a, -1, run), -2, -3), in_runs(g, b, -2, run));
  sums = ir_reduce(g, OP_ADD, ir_cast(g, sums, I32), axis_bit(ir_rank(sums) - 3));
  return ir_reshape(g, sums, whole->shape);
}

// A zero point that is constant along axis `summed` of `x`; NULL if it is zero.
static Node *line_zero_point(Graph *g, Node *zero_point, const Node *x, int summed) {
  if (is_all_zeros(zero_point)) return NULL;
  if (ir_rank(x) < 2 || guard_is(g, ir_size(g, zero_point), 1)) return per_tensor(g, zero_point);
  if (ir_rank(zero_point) == 1) zero_point = ir_unsqueeze(g, zero_point, summed);
  Shape lines = x->shape;
  lines.dim[lines.rank + summed] = sym_int(g, 1);
  ir_broadcast(g, zero_point, lines);  // or raises
  return zero_point;
}

static Node *last_axis_sums(Graph *g, Node *x) {
  return ir_reduce(g, OP_ADD, ir_cast(g, x, I32), axis_bit(ir_rank(x) - 1));
}

static Node *as_int32_vector(Graph *g, Node *x) {
  return ir_cast(g, ir_flatten(g, x, 0, ir_rank(x)), I32);
}

// sums - p sum (b - q), for filters `weight` [n, k].
static Node *without_input_zero(Graph *g, Node *sums, Node *zero, Node *weight, Node *weight_zero) {
  if (!zero) return sums;
  Node *filters = as_int32_vector(g, last_axis_sums(g, weight));
  if (weight_zero)
    filters =
        ir_sub(g, filters,
               ir_mul(g, as_int32_vector(g, weight_zero), ir_sym(g, I32, ir_dim(g, weight, 1))));
  return ir_sub(g, sums, ir_mul(g, ir_cast(g, zero, I32), filters));
}

Node *integer_product(Graph *g, Node *a, Node *a_zero, Node *b, Node *b_zero) {
  a_zero = line_zero_point(g, a_zero, a, -1);
  b_zero = line_zero_point(g, b_zero, b, -2);
  if (ir_rank(b) != 2)
    return product_in_runs(g, center(g, a, a_zero, F32), center(g, b, b_zero, F32));
  Node *weight = ir_move_axis(g, b, 0, 1), *sums = ir_integer_linear(g, a, weight);
  if (b_zero) sums = ir_sub(g, sums, ir_mul(g, as_int32_vector(g, b_zero), last_axis_sums(g, a)));
  return without_input_zero(g, sums, a_zero, weight, b_zero);
}

Node *quantized_product(Graph *g, Quantized a, Quantized b) {
  Node *sums = integer_product(g, a.values, a.zero_point, b.values, b.zero_point);
  Node *scale = ir_mul(g, ir_cast(g, a.scale, F32), ir_cast(g, b.scale, F32));
  if (sym_is(ir_size(g, scale), 1)) scale = per_tensor(g, scale);
  return ir_mul(g, ir_cast(g, sums, F32), scale);
}

Node *ir_integer_conv(Graph *g, const Node *like, Node *x, Node *weight, Node *filler) {
  Node proto = {OP_INTEGER_CONV, I32, like->shape, 3, .attrs = like->attrs};
  proto.in = (Node *[]){x, weight, filler ? filler : ir_int(g, x->dtype, 0)};
  proto.shape.dim[proto.shape.rank - 1] = ir_dim(g, weight, 0);
  return ir_node(g, &proto);
}

Node *integer_convolution(Graph *g, const Node *like, Node *x, Node *x_zero, Node *weight,
                          Node *weight_zero) {
  x_zero = is_all_zeros(x_zero) ? NULL : per_tensor(g, x_zero);
  if (is_all_zeros(weight_zero)) weight_zero = NULL;
  Node *sums = ir_integer_conv(g, like, x, weight, x_zero);
  if (weight_zero) {
    Node centered = *sums, *zeros = ir_flatten(g, weight_zero, 0, ir_rank(weight_zero));
    centered.count = 4;
    zeros = ir_broadcast(g, zeros, SHAPE(ir_dim(g, weight, 0)));
    sums = ir_rebuild(g, &centered, (Node *[]){x, weight, sums->in[2], zeros});
  }
  return without_input_zero(g, sums, x_zero, ir_flatten(g, weight, 1, ir_rank(weight)),
                            weight_zero);
}

Node *decompose_integer_conv(Graph *g, Node *node) {
  Node *windows = conv_window_matrices(g, node), *filters = conv_filter_matrices(g, node);
  if (node->attrs.conv.groups == 1) {
    windows = ir_flatten(g, windows, 0, 2);
    filters = ir_flatten(g, filters, 0, 2);
  }
  Shape columns = filters->shape;
  columns.dim[columns.rank - 2] = sym_int(g, 1);
  Node *sums = integer_product(g, windows, NULL, filters,
                               node->count > 3 ? ir_reshape(g, node->in[3], columns) : NULL);
  return ir_reshape(g, ir_move_axis(g, sums, -2, 0), node->shape);
}
