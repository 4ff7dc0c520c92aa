#include "onnx/attending.h"

#include <inttypes.h>

Node *check_position(Graph *g, Node *positions, Sym *limit) {
  positions = ir_cast(g, positions, I64);
  Node *ok = ir_binary(g, OP_AND, ir_binary(g, OP_LE, ir_int(g, I64, 0), positions),
                       ir_binary(g, OP_LT, positions, ir_sym(g, I64, limit)));
  return ir_check(g, positions, ok, 0, "a position or id is out of range", limit);
}

Node *split_heads(Graph *g, Node *x, int64_t heads) {
  Sym *width = ir_dim(g, x, -1);
  if (heads < 1 || heads > MAX_DIMENSION || !guard_is(g, sym_mod(g, width, sym_int(g, heads)), 0))
    ir_fail(g, "shape %s does not split into %" PRId64 " heads", shape_text(g, &x->shape), heads);
  Shape shape = x->shape;
  shape.dim[shape.rank - 1] = sym_int(g, heads);
  shape_push(g, &shape, sym_div(g, width, sym_int(g, heads)));
  return ir_reshape(g, x, shape);
}

Node *merge_heads(Graph *g, Node *x) { return ir_flatten(g, x, ir_rank(x) - 2, ir_rank(x)); }

Node *rotate_heads(Graph *g, Node *x, Node *cosines, Node *sines, bool interleaved) {
  Sym *const *dim = x->shape.dim;
  Sym *one = sym_int(g, 1), *two = sym_int(g, 2), *pairs = ir_dim(g, cosines, -1);
  Sym *turned = sym_times(g, pairs, 2);
  if (guard_less(g, dim[3], turned) || !shape_guard_equal(g, &cosines->shape, &sines->shape))
    ir_fail(g, "cosines %s and sines %s do not fit heads of size %" PRId64,
            shape_text(g, &cosines->shape), shape_text(g, &sines->shape), dim[3]->value);
  int side = interleaved ? 4 : 3;  // the axis that tells the two of a pair apart
  Shape shape = SHAPE(dim[0], dim[1], dim[2], pairs, pairs);
  shape.dim[side] = two;
  Node *paired = ir_reshape(g, ir_widen(g, ir_slice(g, x, 3, sym_int(g, 0), turned, 1)), shape);
  Node *factors[] = {cosines, sines};
  shape.dim[2] = shape.dim[side] = one;
  for (int i = 0; i < 2; i++) {
    Node *factor = ir_cast(g, factors[i], paired->dtype);
    factors[i] = ir_reshape(g, ir_broadcast(g, factor, SHAPE(dim[0], dim[1], pairs)), shape);
  }
  Node *is_second = ir_cast(g, ir_iota_along(g, I32, two, side, 5), BOOL);
  Node *signed_sines = ir_select(g, is_second, factors[1], ir_unary(g, OP_NEG, factors[1]));
  Node *y =
      ir_add(g, ir_mul(g, paired, factors[0]), ir_mul(g, ir_flip(g, paired, side), signed_sines));
  return ir_concat2(g, ir_cast(g, ir_flatten(g, y, 3, 5), x->dtype),
                    ir_slice(g, x, 3, turned, sym_sub(g, dim[3], turned), 1), 3);
}

Node *rotary_rows(Graph *g, Node *table, Node *positions) {
  require_rank(g, table, 2, "a table of cosines or sines");
  return ir_gather(g, table, check_position(g, positions, ir_dim(g, table, 0)), 0);
}
