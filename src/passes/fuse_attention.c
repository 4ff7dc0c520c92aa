// Scaled dot-product attention, as exporters spell it out: a product, a chain of scales, masks,
// casts and reshapes, a softmax, and another product.
#include <math.h>

#include "passes/attention_rules.h"
#include "passes/passes.h"

enum { MOST_STEPS = 12 };

// The nodes from the softmax's operand back to the product of queries and keys.
typedef struct {
  Node *steps[MOST_STEPS], *product;
  int from[MOST_STEPS];  // the operand through which the scores come
  int count;
} Chain;

static bool is_float_cast(const Node *node) {
  return node->op == OP_CAST && dtype_is_float(node->dtype) && dtype_is_float(node->in[0]->dtype);
}

static bool has_matrices_of(const Node *node, const Node *other) {
  int rank = ir_rank(node), other_rank = ir_rank(other);
  return rank >= 2 && sym_same(node->shape.dim[rank - 1], other->shape.dim[other_rank - 1]) &&
         sym_same(node->shape.dim[rank - 2], other->shape.dim[other_rank - 2]);
}

// Whether attention can do what `node` does to the scores in its operand `from`.
static bool is_step(const Node *node, int from) {
  if (node->op == OP_RESHAPE || is_float_cast(node)) return true;
  if (node->count < 2 || !shape_same(&node->shape, &node->in[from]->shape)) return false;
  double number = 0;
  if (node->count == 2) ir_as_number(node->in[1 - from], &number);
  switch (node->op) {
    case OP_ADD: return true;
    case OP_SUB: return from == 0;
    case OP_SELECT: return from > 0;
    case OP_MUL: return isnormal(number);
    case OP_DIV: return from == 0 && isnormal(number);
    case OP_MAX: return absorbs_scores(node->in[1 - from]);
    default: return false;
  }
}

static bool find_chain(Rewriter *r, Node *node, Chain *chain, int count) {
  if (!used_once(r, node)) return false;
  chain->product = node, chain->count = count;
  if (node->op == OP_MATMUL) return true;
  for (int from = 0; count < MOST_STEPS && from < node->count; from++) {
    chain->steps[count] = node, chain->from[count] = from;
    if (is_step(node, from) && find_chain(r, node->in[from], chain, count + 1)) return true;
  }
  return false;
}

// The softmax, among casts and reshapes, in  softmax  or  select(isnan(softmax), 0, softmax).
// Another select of zeros goes to `out_zeroing`.
static Node *match_weights(Rewriter *r, Node *weights, Attention *a, Node **out_zeroing) {
  for (int users = 1; use_count(r, weights) == users;) {
    if (weights->op == OP_SOFTMAX) return weights;
    bool is_select = weights->op == OP_SELECT && ir_is_number(weights->in[1], 0) &&
                     shape_same(&weights->shape, &weights->in[2]->shape);
    if (!is_select && weights->op != OP_RESHAPE && !is_float_cast(weights)) break;
    bool drops_nan = is_select && weights->in[0] == ir_is_nan(r->g, weights->in[2]);
    if (is_select && (a->zero_rows || *out_zeroing)) break;
    if (drops_nan) a->zero_rows = ZERO_NAN_ROWS;
    if (is_select && !drops_nan) *out_zeroing = weights;
    users = 1 + drops_nan;
    weights = weights->in[is_select ? 2 : 0];
  }
  return NULL;
}

// Zeroing the weights whose scores were just filled matters only in rows that are wholly masked.
static bool take_zeroing(Graph *g, Attention *a, const Node *zeroing, Chain *chain) {
  Node *fill = chain->count ? chain->steps[0] : NULL;
  if (!fill || fill->op != OP_SELECT || fill->in[0] != zeroing->in[0] || chain->from[0] != 2 ||
      !shape_same(&fill->shape, &zeroing->shape) || !absorbs_scores(fill->in[1]))
    return false;
  chain->steps[0] = ir_select(g, fill->in[0], ir_float(g, fill->dtype, -INFINITY), fill->in[2]);
  a->zero_rows = ZERO_MASKED_ROWS;
  return chain->steps[0]->op == OP_SELECT;
}

// The scores as [batch, heads, queries, keys]. Where the model has batch and heads as one axis, a
// mask or the queries may still tell them apart.
static Shape shape_of_scores(Graph *g, const Chain *chain) {
  const Node *product = chain->product, *query = product->in[0], *model = product;
  double scale;
  if (ir_rank(product) == 3) {
    for (Node *inner = product->in[0]; inner; inner = match_with_number(inner, OP_MUL, &scale))
      query = inner;
    if (query->op == OP_RESHAPE && has_matrices_of(query->in[0], query) &&
        sym_same(query->shape.dim[0], product->shape.dim[0]))
      model = query->in[0];
    for (int i = 0; i < chain->count; i++)
      if (ir_rank(chain->steps[i]) == 4 && has_matrices_of(chain->steps[i], product))
        model = chain->steps[i];
  }
  int rank = ir_rank(model), split = rank > 3 ? rank - 3 : rank - 2;
  return SHAPE(shape_product(g, &model->shape, 0, split),
               shape_product(g, &model->shape, split, rank - 2), ir_dim(g, product, -2),
               ir_dim(g, product, -1));
}

// `x`, whose matrices broadcast along the leading axes of `user`, under the batch and the heads of
// `scores`. With `may_stay`, those may remain 1.
static Node *by_head(Graph *g, Node *x, const Node *user, const Shape *scores, bool may_stay) {
  int rank = ir_rank(user);
  x = ir_with_rank(g, x, rank);
  if (may_stay && shape_same(&user->shape, scores)) return x;
  Shape spread = user->shape, shape = *scores;
  for (int i = 1; i <= 2; i++) spread.dim[rank - i] = shape.dim[4 - i] = x->shape.dim[rank - i];
  if (may_stay && sym_is(shape_product(g, &x->shape, 0, rank - 2), 1))
    return ir_with_rank(g, ir_reshape(g, x, SHAPE(shape.dim[2], shape.dim[3])), 4);
  return ir_reshape(g, ir_broadcast(g, x, spread), shape);
}

// Masks that meet are combined in the type of the sums.
static Node *combine_masks(Graph *g, Op op, Node *a, Node *b) {
  DType dtype = a->dtype == F64 || b->dtype == F64 ? F64 : F32;
  return ir_binary(g, op, ir_cast(g, a, dtype), ir_cast(g, b, dtype));
}

// The score is dropped before the fill is added. A huge fill itself shows where.
static void fill_scores(Graph *g, Attention *a, Node *keep, Node *fill, bool absorbs) {
  Node *mask = a->mask ? a->mask : ir_float(g, fill->dtype, 0);
  DType dtype = mask->dtype == fill->dtype ? fill->dtype : dtype_accumulator(mask->dtype);
  a->mask = ir_select(g, keep, ir_cast(g, mask, dtype), ir_cast(g, fill, dtype));
  if (!absorbs) a->keep = a->keep ? ir_binary(g, OP_AND, a->keep, keep) : keep;
  a->replaces |= absorbs;
}

static void take_step(Graph *g, Attention *a, const Chain *chain, int i, const Shape *scores) {
  Node *step = chain->steps[i];
  int from = chain->from[i];
  Node *operand = step->in[step->op == OP_SELECT ? 3 - from : 1 - from];
  double number = 1;
  bool is_number = ir_as_number(operand, &number);
  Node *other =
      is_number ? ir_float(g, operand->dtype, number) : by_head(g, operand, step, scores, true);
  if (step->op == OP_SELECT) {
    Node *keep = from == 1 ? step->in[0] : ir_unary(g, OP_NOT, step->in[0]);
    fill_scores(g, a, by_head(g, keep, step, scores, true), other, absorbs_scores(operand));
  } else if (a->mask) {
    a->mask = combine_masks(g, step->op, a->mask, other);
  } else if (step->op == OP_ADD || step->op == OP_SUB) {
    a->mask = step->op == OP_ADD ? other : ir_unary(g, OP_NEG, other);
  }
  if (step->op == OP_MUL || step->op == OP_DIV)
    a->scale *= step->op == OP_MUL ? number : 1 / number;
}

// Some exporters transpose the keys between two reshapes, which then cancel.
static Node *transposed(Graph *g, Node *x) {
  if (x->op != OP_RESHAPE || !has_matrices_of(x->in[0], x)) return ir_move_axis(g, x, -1, -2);
  Shape shape = x->shape;
  shape.dim[shape.rank - 1] = ir_dim(g, x, -2);
  shape.dim[shape.rank - 2] = ir_dim(g, x, -1);
  return ir_reshape(g, ir_move_axis(g, x->in[0], -1, -2), shape);
}

static void take_operands(Rewriter *r, Attention *a, Node *product, Node *mixed, Shape scores) {
  Graph *g = r->g;
  Node *query = without_scale(r, product->in[0], mixed->dtype, &a->scale);
  Node *key = transposed(g, without_scale(r, product->in[1], mixed->dtype, &a->scale));
  DType dtype = mixed->dtype;
  if (query->dtype != dtype || key->dtype != dtype)
    dtype = dtype == F64 || product->dtype == F64 ? F64 : F32;
  a->query = by_head(g, query, product, &scores, false);
  a->key = by_head(g, key, product, &scores, false);
  a->value = by_head(g, mixed->in[1], mixed, &scores, false);
  Node **operands[] = {&a->query, &a->key, &a->value};
  for (int i = 0; i < 3; i++) *operands[i] = ir_cast(g, ir_move_axis(g, *operands[i], 1, 2), dtype);
}

// softmax(q k^T * scale + mask) v -> attention(q, k, v, mask)
static Node *attention_of_products(Rewriter *r, Node *mixed) {
  Graph *g = r->g;
  Attention a = {.scale = 1};
  Chain chain = {0};
  Node *weights = mixed->in[0], *zeroing = NULL;
  Node *softmax = match_weights(r, weights, &a, &zeroing);
  if (!softmax || !find_chain(r, softmax->in[0], &chain, 0)) return NULL;
  if (zeroing && !take_zeroing(g, &a, zeroing, &chain)) return NULL;
  Node *product = chain.product;
  if (!has_matrices_of(weights, product) ||
      !sym_same(ir_dim(g, softmax, -1), ir_dim(g, product, -1)))
    return NULL;
  for (int i = 0; i < ir_rank(mixed) - 2; i++)
    if (!sym_same(weights->shape.dim[i], mixed->shape.dim[i])) return NULL;
  Shape scores = shape_of_scores(g, &chain);
  for (int i = chain.count - 1; i >= 0; i--) {
    if (chain.steps[i]->count == 1) continue;
    if (!has_matrices_of(chain.steps[i], product)) return NULL;
    take_step(g, &a, &chain, i, &scores);
  }
  take_operands(r, &a, product, mixed, scores);
  if (!isnormal((float)a.scale)) return NULL;
  Node *result = ir_cast(g, ir_attention(g, a), mixed->dtype);
  return ir_reshape(g, ir_move_axis(g, result, 2, 1), mixed->shape);
}

// x, if `node` is x - max(x) over `axes`.
static Node *match_lowered(Node *node, int64_t axes) {
  if (node->op != OP_SUB) return NULL;
  const Node *largest = node->in[1];
  return largest->op == OP_REDUCE && largest->attrs.reduce.combine == OP_MAX &&
                 largest->attrs.reduce.axes == axes && largest->in[0] == node->in[0]
             ? node->in[0]
             : NULL;
}

// softmax(x - max(x)) -> softmax(x)
static Node *plain_softmax(Rewriter *r, Node *softmax) {
  Node *x = match_lowered(softmax->in[0], axis_bit(ir_rank(softmax) - 1));
  return x ? ir_softmax(r->g, x, -1) : NULL;
}

// e / sum(e) -> softmax(x), where e is exp(x - max(x))
static Node *softmax_of_quotient(Rewriter *r, Node *div) {
  Node *powers = div->in[0], *sum = div->in[1];
  if (powers->op != OP_EXP || sum->op != OP_REDUCE || sum->in[0] != powers) return NULL;
  uint32_t last = axis_bit(ir_rank(div) - 1);
  bool is_sum = sum->attrs.reduce.combine == OP_ADD && sum->attrs.reduce.axes == last;
  Node *x = is_sum ? match_lowered(powers->in[0], last) : NULL;
  return x ? ir_softmax(r->g, x, -1) : NULL;
}

void fuse_attention(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_LE, settle_comparison},
                               {OP_LT, settle_comparison},
                               {OP_DIV, softmax_of_quotient},
                               {OP_SOFTMAX, plain_softmax},
                               {OP_MATMUL, attention_of_products},
                               {OP_ATTENTION, simplify_attention},
                               {0}};
  rewrite(g, region, rules, NULL);
}
