// LinearAttention does not normalize, so exporters put an LpNormalization before its queries and
// keys, and the scale after that.
#include <float.h>

#include "ir/gated_delta.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

static Node *without_casts_and_reshapes(Node *x) {
  for (x = without_float_casts(x); x->op == OP_RESHAPE; x = without_float_casts(x)) x = x->in[0];
  return x;
}

// The x of: factor * (|x| == 0 ? 0 : x / |x|), along the last axis of `unit`. Else NULL.
static Node *match_unit_length(Graph *g, Node *unit, double *out_factor) {
  Node *select = without_casts_and_reshapes(unit);
  Node *scaled = match_with_number(select, OP_MUL, out_factor);
  if (scaled) select = without_casts_and_reshapes(scaled);
  if (!scaled) *out_factor = 1;
  if (select->op != OP_SELECT || select->in[2]->op != OP_DIV || !ir_is_number(select->in[1], 0))
    return NULL;
  Node *x = select->in[2]->in[0], *length = select->in[2]->in[1];
  if (x->dtype != F32 || !ir_rank(x) || !sym_same(ir_dim(g, x, -1), ir_dim(g, unit, -1)))
    return NULL;
  Node *squares = ir_reduce(g, OP_ADD, ir_mul(g, x, x), axis_bit(ir_rank(x) - 1));
  if (length != ir_unary(g, OP_SQRT, squares) || select->in[0] != ir_with(g, OP_EQ, length, 0))
    return NULL;
  return ir_reshape(g, x->op == OP_CAST ? without_float_casts(x) : x, unit->shape);
}

// gated_delta(c q / |q|, k / |k|, ..) -> gated_delta(q, k, ..) that normalizes, and scales by c.
// The least epsilon keeps zeros, and changes nothing whose squares float32 can sum.
static Node *take_norms(Rewriter *r, Node *node) {
  double factors[2];
  if (node->attrs.gated_delta.normalizes) return NULL;
  Node **operands = arena_copy(r->g->arena, (const void *)node->in, node->count * sizeof(Node *));
  for (int i = 0; i < 2; i++) {
    operands[i] = match_unit_length(r->g, operands[i], &factors[i]);
    if (!operands[i] || operands[i]->dtype == F64) return NULL;
  }
  if (factors[1] != 1) return NULL;
  Node fused = *node;
  fused.attrs.gated_delta.scale *= factors[0];
  fused.attrs.gated_delta.normalizes = true;
  fused.attrs.gated_delta.epsilon = FLT_MIN;
  return ir_rebuild(r->g, &fused, operands);
}

void fuse_unit_lengths(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_GATED_DELTA, take_norms}, {0}};
  rewrite(g, region, rules, NULL);
}
