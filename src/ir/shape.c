// Symbolic shapes.
#include <inttypes.h>

#include "ir/graph.h"

int ir_axis(Graph *g, int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) ir_fail(g, "axis %" PRId64 " is outside rank %d", axis, rank);
  return (int)(axis < 0 ? axis + rank : axis);
}

Sym *ir_dim(Graph *g, const Node *x, int64_t axis) {
  return sym_resolve(x->shape.dim[ir_axis(g, axis, x->shape.rank)]);
}

Sym *ir_size(Graph *g, const Node *x) { return shape_product(g, &x->shape, 0, x->shape.rank); }

void shape_push(Graph *g, Shape *shape, Sym *dim) {
  if (shape->rank == MAX_RANK) ir_refuse(g, "it needs a tensor of more than %d axes", MAX_RANK);
  shape->dim[shape->rank++] = dim;
}

void shape_extend(Graph *g, Shape *shape, const Shape *source, int from, int to) {
  for (int i = from; i < to; i++) shape_push(g, shape, source->dim[i]);
}

Shape shape_of_ints(Graph *g, const int64_t *dims, int rank) {
  Shape shape = {0};
  for (int i = 0; i < rank; i++) shape_push(g, &shape, sym_int(g, dims[i]));
  return shape;
}

Sym *shape_product(Graph *g, const Shape *shape, int from, int to) {
  Sym *product = sym_int(g, 1);
  for (int i = from; i < to; i++) product = sym_mul(g, product, shape->dim[i]);
  return product;
}

Shape shape_broadcast(Graph *g, const Shape *a, const Shape *b) {
  Shape shape = a->rank >= b->rank ? *a : *b;
  const Shape *shorter = a->rank >= b->rank ? b : a;
  for (int i = 0; i < shorter->rank; i++) {
    Sym **dim = &shape.dim[shape.rank - shorter->rank + i], *other = shorter->dim[i];
    if (sym_is(other, 1)) continue;
    if (sym_is(*dim, 1) || guard_equal(g, *dim, other) || guard_is(g, *dim, 1)) {
      *dim = other;
    } else if (!guard_is(g, other, 1)) {
      ir_fail(g, "shapes %s and %s do not broadcast", shape_text(g, a), shape_text(g, b));
    }
  }
  return shape;
}

bool shape_same(const Shape *a, const Shape *b) {
  bool same = a->rank == b->rank;
  for (int i = 0; same && i < a->rank; i++) same = sym_same(a->dim[i], b->dim[i]);
  return same;
}

bool shape_guard_equal(Graph *g, const Shape *a, const Shape *b) {
  bool equal = a->rank == b->rank;
  for (int i = 0; equal && i < a->rank; i++) equal = guard_equal(g, a->dim[i], b->dim[i]);
  return equal;
}

bool shape_is_static(const Shape *shape) {
  for (int i = 0; i < shape->rank; i++)
    if (!sym_is_constant(shape->dim[i])) return false;
  return true;
}

bool shape_is_empty(const Shape *shape) { return shape_count_now(shape) == 0; }

int64_t shape_count_now(const Shape *shape) {
  int64_t count = 1;
  for (int i = 0; i < shape->rank; i++)
    if (__builtin_mul_overflow(count, shape->dim[i]->value, &count)) count = INT64_MAX;
  return count;
}

int64_t shape_eval(const Shape *shape, Bindings *bindings, int64_t *out_dims) {
  int64_t count = 1;
  for (int i = 0; i < shape->rank; i++) {
    int64_t dim = sym_eval(shape->dim[i], bindings);
    if (out_dims) out_dims[i] = dim;
    count *= dim;
  }
  return count;
}

const char *shape_text(Graph *g, const Shape *shape) {
  Text text = {.arena = g->arena};
  for (int i = 0; i < shape->rank; i++)
    text_add(&text, "%s%" PRId64, i ? ", " : "", shape->dim[i]->value);
  return arena_format(g->arena, "[%s]", text_chars(&text));
}

Node *require_rank(Graph *g, Node *x, int rank, const char *name) {
  if (ir_rank(x) != rank)
    ir_fail(g, "%s has shape %s, but must have %d axes", name, shape_text(g, &x->shape), rank);
  return x;
}

Node *require_shape(Graph *g, Node *x, Shape shape, const char *name) {
  if (!shape_guard_equal(g, &x->shape, &shape))
    ir_fail(g, "%s has shape %s in place of %s", name, shape_text(g, &x->shape),
            shape_text(g, &shape));
  return x;
}
