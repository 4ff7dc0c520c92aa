#include "passes/attention_rules.h"

#include <math.h>

// How far the matchers look back.
enum { MOST_DEPTH = 8 };

bool absorbs_scores(const Node *node) {
  double number;
  return ir_as_number(node, &number) && number <= -1e30;
}

static Node *peel(Rewriter *r, Node *x, DType dtype, double *scale, int depth) {
  if (!depth || !used_once(r, x)) return x;
  if (x->op == OP_RESHAPE || x->op == OP_TRANSPOSE) {
    Node *inner = peel(r, x->in[0], dtype, scale, depth - 1), view = *x;
    view.dtype = inner->dtype;
    return ir_rebuild(r->g, &view, &inner);
  }
  double number = 1;
  Node *inner = match_with_number(x, OP_MUL, &number);
  if (!inner && (inner = match_with_number(x, OP_DIV, &number))) number = 1 / number;
  if (!inner && (inner = match_with_number(x, OP_ADD, &number))) number = number == 0;
  if (x->op == OP_CAST && x->in[0]->dtype == dtype && x->dtype == dtype_accumulator(dtype))
    inner = x->in[0];
  if (!inner || !isnormal(number)) return x;
  *scale *= number;
  return peel(r, inner, dtype, scale, depth - 1);
}

Node *without_scale(Rewriter *r, Node *x, DType dtype, double *scale) {
  return peel(r, x, dtype, scale, 2 * MOST_DEPTH);
}

// ---- Positions. A point is one coordinate for each axis, counted from the last.

typedef struct {
  Sym *back[MAX_RANK];
} Point;

static Point any_point(Graph *g, const Shape *shape) {
  static const char *const names[MAX_RANK] = {"a", "b", "c", "d", "e", "f",
                                              "g", "h", "i", "j", "k", "l"};
  Point point = {0};
  for (int i = 0; i < shape->rank; i++) {
    Sym *extent = shape->dim[shape->rank - 1 - i];
    point.back[i] = sym_is(extent, 1) ? sym_int(g, 0) : sym_index(g, names[i], extent);
  }
  return point;
}

// Moves `point` to the operand of a reshape that only adds or drops axes of 1.
static bool follow_reshape(const Node *node, Point *point) {
  const Shape *from = &node->shape, *to = &node->in[0]->shape;
  Point moved = {0};
  for (int i = 0, at = 0; i < to->rank; i++) {
    if (sym_is(to->dim[to->rank - 1 - i], 1)) continue;
    while (at < from->rank && sym_is(from->dim[from->rank - 1 - at], 1)) at++;
    if (at == from->rank || !sym_same(from->dim[from->rank - 1 - at], to->dim[to->rank - 1 - i]))
      return false;
    moved.back[i] = point->back[at++];
  }
  *point = moved;
  return true;
}

// The element of int64 `node` at `point`, if it is a sum of positions and sizes; else NULL.
static Sym *position_at(Graph *g, const Node *node, Point point, int depth) {
  if (!depth || node->dtype != I64) return NULL;
  if (node->op == OP_IOTA) return sym_is(node->shape.dim[0], 1) ? sym_int(g, 0) : point.back[0];
  if (node->op == OP_HOST && shape_count_now(&node->shape) == 1) {
    Sym *value = sym_resolve(node->elements[0]);
    return value->lowest >= -MAX_ELEMENTS && value->highest <= MAX_ELEMENTS ? value : NULL;
  }
  if (node->op == OP_BROADCAST || (node->op == OP_RESHAPE && follow_reshape(node, &point)))
    return position_at(g, node->in[0], point, depth - 1);
  if (node->op != OP_ADD && node->op != OP_SUB) return NULL;
  Sym *a = position_at(g, node->in[0], point, depth - 1);
  Sym *b = a ? position_at(g, node->in[1], point, depth - 1) : NULL;
  return !b ? NULL : node->op == OP_ADD ? sym_add(g, a, b) : sym_sub(g, a, b);
}

// What is at least 0 exactly where the condition `node` holds, or NULL.
static Sym *margin_at(Graph *g, const Node *node, Point point, int depth) {
  if (!depth) return NULL;
  if (node->op == OP_BROADCAST || (node->op == OP_RESHAPE && follow_reshape(node, &point)))
    return margin_at(g, node->in[0], point, depth - 1);
  if (node->op == OP_NOT) {
    Sym *margin = margin_at(g, node->in[0], point, depth - 1);
    return margin ? sym_sub(g, sym_int(g, -1), margin) : NULL;
  }
  if (node->op != OP_LE && node->op != OP_LT) return NULL;
  Sym *low = position_at(g, node->in[0], point, MOST_DEPTH);
  Sym *high = low ? position_at(g, node->in[1], point, MOST_DEPTH) : NULL;
  return high ? sym_plus(g, sym_sub(g, high, low), node->op == OP_LT ? -1 : 0) : NULL;
}

Node *settle_comparison(Rewriter *r, Node *comparison) {
  Graph *g = r->g;
  Sym *margin = margin_at(g, comparison, any_point(g, &comparison->shape), 1);
  if (!margin || (margin->lowest < 0 && margin->highest >= 0)) return NULL;
  return ir_full(g, BOOL, comparison->shape, margin->lowest >= 0);
}

// ---- Attention

static Node *without_leading_ones(Graph *g, Node *x) {
  bool adds_ones = x->op == OP_RESHAPE && ir_rank(x->in[0]) < ir_rank(x) &&
                   x == ir_with_rank(g, x->in[0], ir_rank(x));
  return adds_ones ? x->in[0] : x;
}

static Node *without_broadcast(Graph *g, Node *mask) {
  if (!mask) return NULL;
  while ((mask = without_leading_ones(g, mask))->op == OP_BROADCAST) mask = mask->in[0];
  return ir_with_rank(g, mask, 4);
}

// If `visible` is the causal triangle and something else, that; else NULL.
static Node *without_triangle(Graph *g, Node *visible, const Shape *scores, int depth) {
  for (int side = 0; depth && visible->op == OP_AND && side < 2; side++) {
    Node *rest = without_triangle(g, visible->in[side], scores, depth - 1);
    if (rest) return ir_binary(g, OP_AND, rest, visible->in[1 - side]);
  }
  if (depth && visible->op == OP_BROADCAST)
    return without_triangle(g, visible->in[0], scores, depth - 1);
  Point point = any_point(g, scores);
  Sym *margin = margin_at(g, visible, point, MOST_DEPTH);
  Sym *lead = margin ? sym_add(g, margin, sym_sub(g, point.back[0], point.back[1])) : NULL;
  bool is_triangle =
      lead && !lead->varies && guard_equal(g, lead, sym_sub(g, scores->dim[1], scores->dim[0]));
  return is_triangle ? ir_int(g, BOOL, 1) : NULL;
}

// select(triangle and rest, mask, -inf) -> causal, with select(rest, mask, -inf). A finite fill
// counts as -inf only if each query is sure to see a key.
static void take_triangle(Graph *g, Attention *a) {
  Node *select = without_leading_ones(g, a->mask);
  if (select->op != OP_SELECT) return;
  int hidden = absorbs_scores(select->in[2]) ? 2 : 1;
  if (!absorbs_scores(select->in[hidden])) return;
  Node *fill = select->in[hidden], *shown = select->in[3 - hidden];
  Shape scores = SHAPE(ir_dim(g, a->query, 1), ir_dim(g, a->key, 1));
  Node *visible = hidden == 2 ? select->in[0] : ir_unary(g, OP_NOT, select->in[0]);
  Node *rest = without_triangle(g, visible, &scores, MOST_DEPTH / 2);
  if (!rest) return;
  bool is_plain = ir_is_number(rest, 1) && ir_is_number(shown, 0);
  if (!ir_is_number(fill, -INFINITY) && (!is_plain || guard_less(g, scores.dim[1], scores.dim[0])))
    return;
  a->causal = true;
  a->mask = is_plain && !a->keep ? NULL : ir_select(g, rest, shown, fill);
}

// `x` [batch, length, heads, size] with each run of equal heads as one, if they are a broadcast.
static Node *without_repeats(Graph *g, Node *x) {
  int axis = x->op == OP_TRANSPOSE ? (int)x->attrs.transpose.perm[2] : 2;
  Node *heads = x->op == OP_TRANSPOSE ? x->in[0] : x;
  Node *spread = heads->op == OP_RESHAPE ? heads->in[0] : heads;
  int split = spread != heads;  // whether the heads are two axes there
  if (spread->op != OP_BROADCAST || ir_rank(spread) != 4 + split) return x;
  Shape shape = spread->shape;
  if (split && ir_flatten(g, spread, axis, axis + 2) != heads) return x;
  Node *source = ir_with_rank(g, spread->in[0], shape.rank);
  if (!sym_is(source->shape.dim[axis + split], 1)) return x;
  shape.dim[axis + split] = sym_int(g, 1);
  Node *distinct = ir_flatten(g, ir_broadcast(g, source, shape), axis, axis + split + 1);
  return heads == x ? distinct : ir_transpose(g, distinct, x->attrs.transpose.perm);
}

Node *simplify_attention(Rewriter *r, Node *attention) {
  Graph *g = r->g;
  Attention a = attention_of_node(attention);
  a.mask = without_broadcast(g, a.mask);
  a.keep = without_broadcast(g, a.keep);
  if (a.mask) take_triangle(g, &a);
  if (a.mask && !a.keep && ir_is_number(a.mask, 0)) a.mask = NULL;
  Node *key = without_repeats(g, a.key), *value = without_repeats(g, a.value);
  if (sym_same(ir_dim(g, key, 2), ir_dim(g, value, 2))) a.key = key, a.value = value;
  return ir_attention(g, a);
}
