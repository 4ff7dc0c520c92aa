// Bisection, distances between rows, and the statistics of norms.
#include "onnx/numerics.h"

Node *first_above(Graph *g, Node *bounds, Node *targets) {
  Sym *classes = ir_dim(g, bounds, 1);
  Node *flat = ir_flatten(g, bounds, 0, 2), *last = ir_sym(g, I64, sym_plus(g, classes, -1));
  Node *rows =
      ir_mul(g, ir_iota_along(g, I64, ir_dim(g, bounds, 0), 0, 2), ir_sym(g, I64, classes));
  int64_t span = 1;
  while (guard_less(g, sym_int(g, span), classes)) span *= 2;
  Node *place = ir_full(g, I64, targets->shape, 0);
  for (int64_t step = span / 2; step; step /= 2) {
    Node *next = ir_binary(g, OP_MIN, ir_add(g, place, ir_int(g, I64, step)), last);
    Node *before = ir_gather(g, flat, ir_with(g, OP_SUB, ir_add(g, rows, next), 1), 0);
    place = ir_select(g, ir_binary(g, OP_LE, before, targets), next, place);
  }
  return place;
}

static Node *squared_lengths(Graph *g, Node *rows) {
  return ir_reduce(g, OP_ADD, ir_mul(g, rows, rows), axis_bit(1));
}

Node *squared_distances(Graph *g, Node *a, Node *b) {
  Node *products = ir_matmul(g, a, ir_move_axis(g, b, 0, 1));
  Node *lengths = ir_add(g, squared_lengths(g, a), ir_move_axis(g, squared_lengths(g, b), 0, 1));
  return ir_with(g, OP_MAX, ir_sub(g, lengths, ir_with(g, OP_MUL, products, 2)), 0);
}

Node *inverse_deviation(Graph *g, Node *variance, double epsilon) {
  Node *deviation = ir_unary(g, OP_SQRT, ir_with(g, OP_ADD, variance, epsilon));
  return ir_div(g, ir_float(g, variance->dtype, 1), deviation);
}

Node *mean_square(Graph *g, Node *x, uint32_t axes) { return ir_mean(g, ir_mul(g, x, x), axes); }
