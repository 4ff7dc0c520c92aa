#include "onnx/attending.h"
#include "ir/indices.h"

#include <inttypes.h>

Node *check_position(Graph *g, Node *positions, Sym *limit) {
  return check_below(g, positions, limit, "a position or id is out of range");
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

typedef struct {
  Sym *pairs, *turned;
  int side;  // the axis that tells the two of a pair apart
} Pairing;

static Shape paired_shape(Graph *g, const Pairing *p, Sym *batch, Sym *length, Sym *heads) {
  Shape shape = SHAPE(batch, length, heads, p->pairs, p->pairs);
  shape.dim[p->side] = sym_int(g, 2);
  return shape;
}

typedef enum { OWN, PARTNER, UNTURNED } Channels;

// Each is widened by itself, so that a kernel reads `x` again and nothing is stored in between.
static Node *channels(Graph *g, const Pairing *p, Node *x, Node *gain, Channels which) {
  Sym *const *dim = x->shape.dim;
  if (which == UNTURNED) {
    x = ir_slice(g, x, 3, p->turned, sym_sub(g, dim[3], p->turned), 1);
  } else {
    x = ir_slice(g, x, 3, sym_int(g, 0), p->turned, 1);
    x = ir_reshape(g, x, paired_shape(g, p, dim[0], dim[1], dim[2]));
  }
  x = ir_widen(g, which == PARTNER ? ir_flip(g, x, p->side) : x);
  return gain ? ir_mul(g, x, channels(g, p, ir_with_rank(g, gain, 4), NULL, which)) : x;
}

// One tensor holds the cosines and both signs of the sines. Every layer reads it, and it then takes
// one kernel.
static Node *rotary_factors(Graph *g, const Pairing *p, const Node *x, Node *cosines, Node *sines) {
  Sym *const *dim = x->shape.dim;
  DType dtype = dtype_accumulator(x->dtype);
  Shape shape = paired_shape(g, p, dim[0], dim[1], sym_int(g, 1));
  shape.dim[p->side] = sym_int(g, 1);
  Node *factors[] = {cosines, sines};
  for (int i = 0; i < 2; i++) {
    Node *factor = ir_cast(g, factors[i], dtype);
    factors[i] = ir_reshape(g, ir_broadcast(g, factor, SHAPE(dim[0], dim[1], p->pairs)), shape);
  }
  Node *signs = ir_with(g, OP_MUL, ir_iota_along(g, dtype, sym_int(g, 2), p->side, 5), 2);
  return ir_concat2(g, factors[0], ir_mul(g, factors[1], ir_with(g, OP_SUB, signs, 1)), p->side);
}

Node *rotate_widened(Graph *g, Node *x, Node *gain, Node *cosines, Node *sines, bool interleaved) {
  Sym *size = ir_dim(g, x, 3), *pairs = ir_dim(g, cosines, -1);
  Pairing p = {pairs, sym_times(g, pairs, 2), interleaved ? 4 : 3};
  if (guard_less(g, size, p.turned) || !shape_guard_equal(g, &cosines->shape, &sines->shape))
    ir_fail(g, "cosines %s and sines %s do not fit heads of size %" PRId64,
            shape_text(g, &cosines->shape), shape_text(g, &sines->shape), size->value);
  Node *factors = rotary_factors(g, &p, x, cosines, sines);
  Node *y = ir_add(g, ir_mul(g, channels(g, &p, x, gain, OWN), ir_part(g, factors, p.side, 0, 1)),
                   ir_mul(g, channels(g, &p, x, gain, PARTNER), ir_part(g, factors, p.side, 1, 2)));
  return ir_concat2(g, ir_flatten(g, y, 3, 5), channels(g, &p, x, gain, UNTURNED), 3);
}

Node *rotate_heads(Graph *g, Node *x, Node *cosines, Node *sines, bool interleaved) {
  return ir_cast(g, rotate_widened(g, x, NULL, cosines, sines, interleaved), x->dtype);
}

Node *rotary_rows(Graph *g, Node *table, Node *positions) {
  require_rank(g, table, 2, "a table of cosines or sines");
  return ir_gather(g, table, check_position(g, positions, ir_dim(g, table, 0)), 0);
}
