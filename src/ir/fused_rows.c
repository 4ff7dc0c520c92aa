// Softmax and norms.
#include "ir/fused.h"

static uint32_t last_axis(const Node *x) { return axis_bit(ir_rank(x) - 1); }

static void require_float(Graph *g, const Node *x) {
  if (!dtype_is_float(x->dtype)) ir_fail(g, "the input is %s, not a float", dtype_name(x->dtype));
}

Node *ir_softmax(Graph *g, Node *x, int64_t axis) {
  require_float(g, x);
  Node *rows = ir_move_axis(g, x, axis, -1);
  Node proto = {.op = OP_SOFTMAX, .dtype = x->dtype, .shape = rows->shape, .count = 1, .in = &rows};
  return ir_move_axis(g, ir_node(g, &proto), -1, axis);
}

Node *decompose_softmax(Graph *g, Node *node) {
  Node *x = ir_widen(g, node->in[0]);
  Node *powers = ir_unary(g, OP_EXP, ir_sub(g, x, ir_reduce(g, OP_MAX, x, last_axis(x))));
  return ir_cast(g, ir_div(g, powers, ir_reduce(g, OP_ADD, powers, last_axis(x))), node->dtype);
}

static Node *scale_and_shift(Graph *g, Node *x, Node *scale, Node *shift) {
  if (scale) x = ir_mul(g, x, ir_cast(g, scale, x->dtype));
  return shift ? ir_add(g, x, ir_cast(g, shift, x->dtype)) : x;
}

static bool is_row_vector(Graph *g, const Node *vector, const Node *x) {
  return vector->dtype == x->dtype && ir_rank(vector) == 1 &&
         sym_same(ir_dim(g, vector, 0), ir_dim(g, x, -1));
}

Node *ir_norm(Graph *g, Node *x, Node *scale, Node *shift, double epsilon, bool centered) {
  require_float(g, x);
  ir_axis(g, -1, ir_rank(x));
  if ((scale && !is_row_vector(g, scale, x)) || (shift && !is_row_vector(g, shift, x))) {
    Node *plain = ir_norm(g, ir_widen(g, x), NULL, NULL, epsilon, centered);
    return ir_cast(g, scale_and_shift(g, plain, scale, shift), x->dtype);
  }
  Node *operands[] = {x, scale ? scale : shift, shift};
  return ir_node(g, &(Node){OP_NORM, x->dtype, x->shape, 1 + !!scale + !!shift, operands,
                            .attrs.norm = {epsilon, centered, !!scale, !!shift}});
}

Node *decompose_norm(Graph *g, Node *node) {
  Node *x = ir_widen(g, node->in[0]);
  if (node->attrs.norm.centered) x = ir_sub(g, x, ir_mean(g, x, last_axis(x)));
  Node *variance = ir_mean(g, ir_mul(g, x, x), last_axis(x));
  x = ir_div(g, x, ir_unary(g, OP_SQRT, ir_with(g, OP_ADD, variance, node->attrs.norm.epsilon)));
  x = scale_and_shift(g, x, node->attrs.norm.scaled ? node->in[1] : NULL,
                      node->attrs.norm.shifted ? node->in[node->count - 1] : NULL);
  return ir_cast(g, x, node->dtype);
}
