// Layer norm and RMS norm, as exporters spell them out.
#include "passes/passes.h"
#include "passes/rewrite.h"

static Node *without_widening(Node *x) {
  return x->op == OP_CAST && dtype_is_half(x->in[0]->dtype) && x->dtype == F32 ? x->in[0] : x;
}

// x, if `node` is the mean of x over its last axis.
static Node *match_mean(Graph *g, Node *node) {
  node = without_float_casts(node);
  if (node->op != OP_DIV || node->in[0]->op != OP_REDUCE) return NULL;
  Node *sum = node->in[0], *x = sum->in[0];
  if (sum->attrs.reduce.combine != OP_ADD || sum->attrs.reduce.axes != axis_bit(ir_rank(x) - 1))
    return NULL;
  return node->in[1] == ir_sym(g, node->dtype, ir_dim(g, x, -1)) ? without_widening(x) : NULL;
}

// x, if `node` is sqrt(mean(x * x) + epsilon).
static Node *match_deviation(Graph *g, Node *node, double *out_epsilon) {
  Node *variance = node->op == OP_SQRT ? match_with_number(node->in[0], OP_ADD, out_epsilon) : NULL;
  Node *squares = variance ? match_mean(g, variance) : NULL;
  return squares && squares->op == OP_MUL && squares->in[0] == squares->in[1] ? squares->in[0]
                                                                              : NULL;
}

static Node *normalised(Graph *g, Node *x, Node *deviation) {
  double epsilon;
  Node *measured = match_deviation(g, deviation, &epsilon);
  if (!measured || without_widening(measured) != without_widening(x)) return NULL;
  bool centered = x->op == OP_SUB && match_mean(g, x->in[1]) == without_widening(x->in[0]);
  return ir_norm(g, centered ? x->in[0] : x, NULL, NULL, epsilon, centered);
}

// d / sqrt(mean(d * d) + epsilon) -> norm(x), where d is x or x - mean(x)
static Node *norm_of_quotient(Rewriter *r, Node *div) {
  return normalised(r->g, div->in[0], div->in[1]);
}

// d * (1 / sqrt(mean(d * d) + epsilon)) -> norm(x)
static Node *norm_of_product(Rewriter *r, Node *mul) {
  for (int side = 0; side < 2; side++) {
    Node *inverse = mul->in[side];
    if (inverse->op != OP_DIV || !ir_is_number(inverse->in[0], 1)) continue;
    Node *norm = normalised(r->g, mul->in[1 - side], inverse->in[1]);
    if (norm) return norm;
  }
  return NULL;
}

// norm(x) * scale -> norm(x, scale), and norm(x, scale) + shift -> norm(x, scale, shift)
static Node *absorb_vector(Rewriter *r, Node *node) {
  for (int side = 0; side < 2; side++) {
    Node *norm = node->in[side], *vector = node->in[1 - side];
    if (norm->op != OP_NORM || !used_once(r, norm) || norm->attrs.norm.shifted) continue;
    if (ir_rank(vector) != 1 || !sym_same(vector->shape.dim[0], ir_dim(r->g, norm, -1))) continue;
    Node *scale = norm->attrs.norm.scaled ? norm->in[1] : NULL;
    if (node->op == OP_MUL && scale) continue;
    return ir_norm(r->g, norm->in[0], node->op == OP_MUL ? vector : scale,
                   node->op == OP_ADD ? vector : NULL, norm->attrs.norm.epsilon,
                   norm->attrs.norm.centered);
  }
  return NULL;
}

void fuse_norms(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_DIV, norm_of_quotient},
                               {OP_MUL, norm_of_product},
                               {OP_MUL, absorb_vector},
                               {OP_ADD, absorb_vector},
                               {0}};
  rewrite(g, region, rules, NULL);
}
