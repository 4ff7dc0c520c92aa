// Attention.
#include <math.h>

#include "ir/attending.h"

static bool attention_fits(Graph *g, const Attention *a) {
  Node *q = a->query, *k = a->key, *v = a->value;
  if (ir_rank(q) != 4 || ir_rank(k) != 4 || ir_rank(v) != 4) return false;
  bool fits = dtype_is_float(q->dtype) && k->dtype == q->dtype && v->dtype == q->dtype &&
              guard_equal(g, ir_dim(g, q, 0), ir_dim(g, k, 0)) &&
              guard_equal(g, ir_dim(g, q, 3), ir_dim(g, k, 3)) && ir_dim(g, k, 2)->value > 0 &&
              guard_is(g, sym_mod(g, ir_dim(g, q, 2), ir_dim(g, k, 2)), 0);
  for (int i = 0; i < 3; i++) fits = fits && guard_equal(g, ir_dim(g, k, i), ir_dim(g, v, i));
  return fits;
}

Node *ir_attention(Graph *g, Attention a) {
  if (!attention_fits(g, &a))
    ir_fail(g, "query %s, key %s and value %s do not fit as [batch, length, heads, size]",
            shape_text(g, &a.query->shape), shape_text(g, &a.key->shape),
            shape_text(g, &a.value->shape));
  Sym *const *dim = a.query->shape.dim;
  Shape shape = SHAPE(dim[0], dim[1], dim[2], ir_dim(g, a.value, 3));
  if (a.mask) {
    a.mask = ir_with_rank(g, a.mask, 4);
    ir_broadcast(g, a.mask, SHAPE(dim[0], dim[2], dim[1], ir_dim(g, a.key, 1)));  // or raises
    if (!dtype_is_float(a.mask->dtype)) ir_fail(g, "the mask is %s", dtype_name(a.mask->dtype));
  }
  if (a.keep) a.keep = ir_with_rank(g, a.keep, 4);
  Node proto = {OP_ATTENTION,
                a.query->dtype,
                shape,
                a.mask ? 4 + !!a.keep : 3,
                (Node *[]){a.query, a.key, a.value, a.mask, a.keep},
                .attrs.attention = {a.scale, a.causal, a.zero_rows, a.mask && a.replaces}};
  return shape_is_empty(&a.key->shape) ? decompose_attention(g, &proto) : ir_node(g, &proto);
}

Attention attention_of_node(const Node *node) {
  return (Attention){node->in[0],
                     node->in[1],
                     node->in[2],
                     node->count > 3 ? node->in[3] : NULL,
                     node->attrs.attention.scale,
                     node->attrs.attention.causal,
                     (ZeroRows)node->attrs.attention.zero_rows,
                     node->count > 4 ? node->in[4] : NULL,
                     node->attrs.attention.replaces};
}

Node *decompose_attention(Graph *g, Node *node) {
  Sym *const *dim = node->shape.dim;
  Sym *groups = ir_dim(g, node->in[1], 2), *keys = ir_dim(g, node->in[1], 1);
  Node *grouped = ir_matmul(g, heads_by_group(g, node->in[0], groups),
                            ir_move_axis(g, heads_by_group(g, node->in[1], groups), -1, -2));
  Node *scores = ir_reshape(g, grouped, SHAPE(dim[0], dim[2], dim[1], keys));
  scores = ir_with(g, OP_MUL, scores, node->attrs.attention.scale);
  if (node->count > 4) scores = ir_select(g, node->in[4], scores, ir_float(g, scores->dtype, 0));
  Node *mask = node->count > 3 ? ir_cast(g, node->in[3], scores->dtype) : NULL;
  if (node->attrs.attention.replaces)
    scores = ir_select(g, ir_with(g, OP_LT, mask, REPLACING_MASK), ir_float(g, scores->dtype, 0),
                       scores);
  if (mask) scores = ir_add(g, scores, mask);
  if (node->attrs.attention.causal) {
    Node *last =
        ir_add(g, ir_iota_along(g, I64, dim[1], 0, 2), ir_sym(g, I64, sym_sub(g, keys, dim[1])));
    scores = ir_select(g, ir_binary(g, OP_LE, ir_iota(g, I64, keys), last), scores,
                       ir_float(g, scores->dtype, -INFINITY));
  }
  Node *weights = ir_softmax(g, scores, -1);
  if (node->attrs.attention.zero_rows) {
    Node *masked = node->attrs.attention.zero_rows == ZERO_NAN_ROWS
                       ? ir_is_nan(g, weights)
                       : ir_with(g, OP_EQ, ir_reduce(g, OP_MAX, scores, axis_bit(3)), -INFINITY);
    weights = ir_select(g, masked, ir_float(g, weights->dtype, 0), weights);
  }
  Node *mixed =
      ir_matmul(g, ir_reshape(g, weights, grouped->shape), heads_by_group(g, node->in[2], groups));
  mixed = ir_reshape(g, mixed, SHAPE(dim[0], dim[2], dim[1], dim[3]));
  return ir_cast(g, ir_move_axis(g, mixed, 1, 2), node->dtype);
}
