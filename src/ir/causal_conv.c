#include "ir/causal_conv.h"

Node *rising_bounds(Graph *g, const Ragged *ragged) {
  Sym *count = ir_size(g, ragged->counts);
  Node *ends = ir_cast(g, ir_add(g, ragged->starts, ragged->counts), I32);
  ends = ir_cumulate(g, OP_MAX, ends, 0, false, false);
  Node *is_inner =
      ir_binary(g, OP_LT, ir_iota(g, I32, count), ir_sym(g, I32, sym_plus(g, count, -1)));
  ends = ir_select(g, is_inner, ends, ir_sym(g, I32, ir_size(g, ragged->offset)));
  return ir_pad(g, ends, 0, sym_int(g, 1), sym_int(g, 0), NULL);
}

static Node *all_samples(Graph *g, const CausalConv *c) {
  return ir_concat2(g, ir_move_axis(g, c->state, 1, 2), c->x, 1);
}

// The samples at `offsets` [n, m] of each of the n `sequences`; negative ones are in its state.
static Node *samples_at(Graph *g, const CausalConv *c, const Ragged *r, Node *sequences,
                        Node *offsets) {
  Node *x = ir_flatten(g, c->x, 0, 2);
  Node *all = ir_concat2(g, x, ir_flatten(g, ir_move_axis(g, c->state, 1, 2), 0, 2), 0);
  sequences = ir_unsqueeze(g, sequences, 1);
  Node *held = ir_mul(g, ir_with(g, OP_ADD, sequences, 1), ir_sym(g, I64, ir_dim(g, c->state, 2)));
  Node *origin =
      ir_select(g, ir_with(g, OP_LT, offsets, 0), ir_add(g, held, ir_sym(g, I64, ir_dim(g, x, 0))),
                ir_gather(g, r->starts, sequences, 0));
  return ir_gather(g, all, clamp_index(g, ir_add(g, origin, offsets), ir_dim(g, all, 0)), 0);
}

Node *causal_windows(Graph *g, const CausalConv *c) {
  Sym *length = ir_dim(g, c->x, 1), *taps = ir_dim(g, c->weight, 0);
  if (!c->bounds)
    return ir_windows(g, all_samples(g, c), 1, length, taps, sym_int(g, 1),
                      sym_int(g, c->dilation));
  Ragged r = ragged_of_bounds(g, c->bounds, length);
  Node *firsts = ir_sub(g, r.offset, ir_sym(g, I64, ir_dim(g, c->state, 2)));
  Node *steps = ir_mul(g, ir_iota(g, I64, taps), ir_int(g, I64, c->dilation));
  Node *offsets = ir_add(g, ir_unsqueeze(g, firsts, 1), steps);
  return ir_unsqueeze(g, samples_at(g, c, &r, r.sequence, offsets), 0);
}

static Node *next_state(Graph *g, const CausalConv *c) {
  Sym *length = ir_dim(g, c->x, 1), *held = ir_dim(g, c->state, 2);
  if (!c->bounds) return ir_move_axis(g, ir_slice(g, all_samples(g, c), 1, length, held, 1), 1, 2);
  Ragged r = ragged_of_bounds(g, c->bounds, length);
  Node *firsts = ir_unsqueeze(g, ir_sub(g, r.counts, ir_sym(g, I64, held)), 1);
  Node *each = ir_iota(g, I64, ir_dim(g, c->state, 0));
  return ir_move_axis(g, samples_at(g, c, &r, each, ir_add(g, firsts, ir_iota(g, I64, held))), 1,
                      2);
}

static Node *convolve(Graph *g, const CausalConv *c) {
  Node *terms = ir_mul(g, ir_cast(g, causal_windows(g, c), F32), c->weight);
  Node *y = ir_squeeze(g, ir_reduce(g, OP_ADD, terms, axis_bit(2)), axis_bit(2));
  y = ir_add(g, y, c->bias);
  return ir_cast(g, c->activates ? ir_mul(g, y, ir_unary(g, OP_SIGMOID, y)) : y, c->x->dtype);
}

void ir_causal_conv(Graph *g, CausalConv c, Node *out_results[CAUSAL_RESULTS]) {
  if (shape_is_empty(&c.x->shape) || shape_is_empty(&c.state->shape)) {
    out_results[CAUSAL_OUTPUT] = shape_is_empty(&c.x->shape) ? c.x : convolve(g, &c);
    out_results[CAUSAL_STATE] = c.state;
    return;
  }
  Node *node = ir_node(g, &(Node){OP_CAUSAL_CONV, DTYPE_NONE, SCALAR_SHAPE, c.bounds ? 5 : 4,
                                  (Node *[]){c.x, c.weight, c.bias, c.state, c.bounds},
                                  .attrs.causal_conv = {c.dilation, c.activates}});
  out_results[CAUSAL_OUTPUT] = ir_pick(g, node, CAUSAL_OUTPUT, c.x->dtype, c.x->shape);
  out_results[CAUSAL_STATE] = ir_pick(g, node, CAUSAL_STATE, c.x->dtype, c.state->shape);
}

CausalConv causal_conv_of_node(const Node *node) {
  Node *const *in = node->in;
  return (CausalConv){in[0],
                      in[1],
                      in[2],
                      in[CAUSAL_STATE_OPERAND],
                      node->count > 4 ? in[4] : NULL,
                      node->attrs.causal_conv.dilation,
                      node->attrs.causal_conv.activates};
}

Node *decompose_causal_conv(Graph *g, Node *pick) {
  CausalConv c = causal_conv_of_node(pick->in[0]);
  return pick->attrs.pick.result == CAUSAL_STATE ? next_state(g, &c) : convolve(g, &c);
}
