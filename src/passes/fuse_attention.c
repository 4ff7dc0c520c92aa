// Scaled dot-product attention, as exporters spell it out.
#include <math.h>

#include "passes/passes.h"
#include "passes/rewrite.h"

// `x` without the finite, non-zero factors around it, which go into `scale`.
static Node *take_scale(Node *x, double *scale) {
  for (;;) {
    double number;
    Node *inner = match_with_number(x, OP_MUL, &number);
    if (!inner && (inner = match_with_number(x, OP_DIV, &number))) number = 1 / number;
    if (!inner || !isnormal(number)) return x;
    *scale *= number;
    x = inner;
  }
}

static Node *match_product(Rewriter *r, Node *scores, double *out_scale) {
  *out_scale = 1;
  Node *product = take_scale(scores, out_scale);
  return product->op == OP_MATMUL && used_once(r, scores) && used_once(r, product) ? product : NULL;
}

// The product in  product * scale + mask.
static Node *match_scores(Rewriter *r, Node *scores, Attention *attention) {
  Node *product = match_product(r, scores, &attention->scale);
  for (int side = 0; !product && scores->op == OP_ADD && used_once(r, scores) && side < 2; side++) {
    product = match_product(r, scores->in[side], &attention->scale);
    attention->mask = scores->in[1 - side];
  }
  return product && shape_same(&product->shape, &scores->shape) ? product : NULL;
}

// The softmax in  softmax  or  select(isnan(softmax), 0, softmax).
static Node *match_weights(Rewriter *r, Node *weights, Attention *attention) {
  if (!used_once(r, weights)) return NULL;
  weights = without_float_casts(weights);
  if (weights->op == OP_SELECT && ir_is_number(weights->in[1], 0) &&
      weights->in[0] == ir_is_nan(r->g, weights->in[2])) {
    attention->zero_rows = ZERO_NAN_ROWS;
    weights = weights->in[2];
  }
  int users = attention->zero_rows ? 2 : 1;
  return weights->op == OP_SOFTMAX && use_count(r, weights) == users ? weights : NULL;
}

// [batch, heads, length, size] or [batch, length, size] as [batch, length, heads, size].
static Node *by_token(Graph *g, Node *x) {
  return ir_rank(x) == 3 ? ir_unsqueeze(g, x, 2) : ir_move_axis(g, x, 1, 2);
}

// softmax(q k^T * scale + mask) v -> attention(q, k, v, mask)
static Node *attention_of_products(Rewriter *r, Node *mixed) {
  Graph *g = r->g;
  int rank = ir_rank(mixed);
  Attention a = {0};
  Node *softmax = rank == 3 || rank == 4 ? match_weights(r, mixed->in[0], &a) : NULL;
  Node *product = softmax ? match_scores(r, without_float_casts(softmax->in[0]), &a) : NULL;
  if (!product || product->dtype != mixed->dtype) return NULL;
  Node *query = take_scale(product->in[0], &a.scale), *key = take_scale(product->in[1], &a.scale);
  for (int i = 0; i < rank - 2; i++)
    if (!sym_same(query->shape.dim[i], key->shape.dim[i]) ||
        !sym_same(query->shape.dim[i], mixed->in[1]->shape.dim[i]))
      return NULL;
  a.query = by_token(g, query);
  a.key = by_token(g, ir_move_axis(g, key, -1, -2));
  a.value = by_token(g, mixed->in[1]);
  if (a.mask && rank == 3) a.mask = ir_unsqueeze(g, ir_with_rank(g, a.mask, 3), 1);
  Node *result = ir_attention(g, a);
  return rank == 3 ? ir_reshape(g, result, mixed->shape) : ir_move_axis(g, result, 2, 1);
}

void fuse_attention(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_MATMUL, attention_of_products}, {0}};
  rewrite(g, region, rules, NULL);
}
