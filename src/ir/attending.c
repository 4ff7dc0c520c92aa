#include "ir/attending.h"

#include <math.h>

Node *swap_heads(Graph *g, Node *x) {
  return ir_move_axis(g, require_rank(g, x, 4, "a tensor of heads"), 1, 2);
}

void attending_add_bias(Graph *g, Attending *a, Node *bias) {
  if (!bias) return;
  if (!dtype_is_float(bias->dtype)) bias = ir_cast(g, bias, a->query->dtype);
  a->bias = a->bias ? ir_add(g, ir_widen(g, a->bias), ir_widen(g, bias)) : bias;
}

void attending_restrict(Graph *g, Attending *a, Node *visible) {
  a->visible = a->visible ? ir_binary(g, OP_AND, a->visible, visible) : visible;
}

static Node *by_batch(Graph *g, Node *values) {
  Sym *one = sym_int(g, 1);
  return ir_reshape(g, ir_cast(g, values, I64), SHAPE(ir_size(g, values), one, one, one));
}

void attending_window(Graph *g, Attending *a, Node *first, int64_t left, int64_t right) {
  Node *keys = ir_iota(g, I64, ir_dim(g, a->key, 1));
  Node *own = ir_add(g, by_batch(g, first), ir_iota_along(g, I64, ir_dim(g, a->query, 1), 2, 4));
  if (left >= 0) {
    Node *earliest = ir_sub(g, own, ir_int(g, I64, min64(left, MAX_ELEMENTS)));
    attending_restrict(g, a, ir_binary(g, OP_LE, earliest, keys));
  }
  if (right >= 0) {
    Node *latest = ir_add(g, own, ir_int(g, I64, min64(right, MAX_ELEMENTS)));
    attending_restrict(g, a, ir_binary(g, OP_LE, keys, latest));
  }
}

Node *keys_below(Graph *g, Sym *keys, Node *lengths) {
  return ir_binary(g, OP_LT, ir_iota(g, I64, keys), by_batch(g, lengths));
}

Node *heads_by_group(Graph *g, Node *x, Sym *groups) {
  Sym *const *dim = x->shape.dim;
  Shape shape = SHAPE(dim[0], groups, sym_div(g, dim[2], groups), dim[1], dim[3]);
  return ir_reshape(g, swap_heads(g, ir_widen(g, x)), shape);
}

static Node *score_weights(Graph *g, const Attending *a, Node *scores) {
  Shape column = scores->shape;
  column.dim[3] = sym_int(g, 1);
  Node *all = scores;
  if (a->sinks) {
    Node *sinks = ir_reshape(g, a->sinks, SHAPE(column.dim[1], column.dim[3], column.dim[3]));
    all = ir_concat2(g, scores, ir_broadcast(g, ir_cast(g, sinks, scores->dtype), column), 3);
  }
  Node *weights = ir_softmax(g, all, 3);
  if (a->zero_rows) {
    Node *masked = ir_with(g, OP_EQ, ir_reduce(g, OP_MAX, all, axis_bit(3)), -INFINITY);
    weights = ir_select(g, masked, ir_float(g, weights->dtype, 0), weights);
  }
  return ir_slice(g, weights, 3, sym_int(g, 0), ir_dim(g, scores, 3), 1);
}

// With the matrix of scores in memory. `shape` is that of the result.
static Node *spell_out(Graph *g, const Attending *a, const Attention *plain, const Shape *shape) {
  Sym *const *dim = shape->dim;
  Sym *groups = ir_dim(g, a->key, 2);
  Node *grouped = ir_matmul(g, heads_by_group(g, a->query, groups),
                            ir_move_axis(g, heads_by_group(g, a->key, groups), -1, -2));
  Node *x = ir_reshape(g, grouped, SHAPE(dim[0], dim[2], dim[1], ir_dim(g, a->key, 1)));
  Node *stages[SCORE_STAGES];
  stages[SCORES_SCALED] = x = ir_with(g, OP_MUL, x, plain->scale);
  if (a->softcap > 0)
    x = ir_with(g, OP_MUL, ir_unary(g, OP_TANH, ir_with(g, OP_DIV, x, a->softcap)), a->softcap);
  stages[SCORES_CAPPED] = x;
  if (plain->mask) x = ir_add(g, x, ir_cast(g, plain->mask, x->dtype));
  stages[SCORES_MASKED] = x;
  stages[SCORES_WEIGHTS] = x = score_weights(g, a, x);
  for (int i = 0; a->out_scores && i < SCORE_STAGES; i++)
    a->out_scores[i] = ir_cast(g, stages[i], a->query->dtype);
  x = ir_matmul(g, ir_reshape(g, x, grouped->shape), heads_by_group(g, a->value, groups));
  return swap_heads(g, ir_reshape(g, x, SHAPE(dim[0], dim[2], dim[1], dim[3])));
}

double attending_scale(Graph *g, const Attending *a) {
  return a->scale ? a->scale : 1 / sqrt((double)guard_value(g, ir_dim(g, a->query, -1)));
}

Node *attend(Graph *g, Attending a) {
  bool is_plain = !(a.softcap > 0) && !a.sinks && !a.out_scores;
  Sym *surplus = sym_sub(g, ir_dim(g, a.key, 1), ir_dim(g, a.query, 1));
  bool causal = is_plain && a.causal_offset && guard_equal(g, a.causal_offset, surplus);
  if (a.causal_offset && !causal) attending_window(g, &a, ir_sym(g, I64, a.causal_offset), -1, 0);
  Node *mask = a.bias;
  if (a.visible) {
    mask = mask ? mask : ir_float(g, a.query->dtype, 0);
    mask = ir_select(g, a.visible, mask, ir_float(g, mask->dtype, -INFINITY));
  }
  double scale = attending_scale(g, &a);
  Attention plain = {
      a.query, a.key, a.value, mask, scale, causal, mask ? a.zero_rows : ZERO_NO_ROWS};
  if (a.value->dtype != a.query->dtype) {
    DType common = a.query->dtype == F64 || a.value->dtype == F64 ? F64 : F32;
    plain.query = ir_cast(g, a.query, common);
    plain.key = ir_cast(g, a.key, common);
    plain.value = ir_cast(g, a.value, common);
    a.value = ir_cast(g, a.value, dtype_accumulator(a.query->dtype));
  }
  Node *result = ir_attention(g, plain);  // it checks the shapes for both ways
  if (!is_plain) result = spell_out(g, &a, &plain, &result->shape);
  return ir_cast(g, result, a.query->dtype);
}
