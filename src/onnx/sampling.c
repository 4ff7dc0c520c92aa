// Interpolation filters, as gathers with weights.
#include "onnx/sampling.h"

// The most elements in one sample, each of which is a gather of its own.
enum { MAX_SAMPLE_TAPS = 1024 };

Node *clamp_between(Graph *g, Node *x, Node *lowest, Node *highest) {
  return ir_select(g, ir_binary(g, OP_LT, lowest, x), ir_binary(g, OP_MIN, x, highest), lowest);
}

static Node *clamp_finite(Graph *g, Node *x) {
  return clamp_between(g, x, ir_int(g, x->dtype, -MAX_ELEMENTS), ir_int(g, x->dtype, MAX_ELEMENTS));
}

Node *whole_number(Graph *g, Node *x) {
  return ir_cast(g, ir_unary(g, OP_FLOOR, clamp_finite(g, x)), I64);
}

Node *clamp_index(Graph *g, Node *index, Sym *size) {
  return ir_binary(g, OP_MIN, ir_with(g, OP_MAX, index, 0), ir_sym(g, I64, sym_plus(g, size, -1)));
}

Node *index_is_inside(Graph *g, Node *index, Sym *size) {
  return ir_binary(g, OP_EQ, index, clamp_index(g, index, size));
}

static Node *mirror_index(Graph *g, Node *index, Sym *size, bool at_centers) {
  Sym *period = sym_max(g, sym_times(g, sym_plus(g, size, -at_centers), 2), sym_int(g, 1));
  Node *last = ir_sym(g, I64, sym_plus(g, period, at_centers - 1));
  Node *opposite = ir_sub(g, ir_int(g, I64, at_centers - 1), index);
  index = ir_binary(g, OP_REM, ir_binary(g, OP_MAX, index, opposite), ir_sym(g, I64, period));
  return ir_binary(g, OP_MIN, index, ir_sub(g, last, index));
}

// Keys's cubic at distances up to 1, and from 1 to 2.
static Node *cubic_near(Graph *g, Node *t, double a) {
  Node *factor = ir_with(g, OP_SUB, ir_with(g, OP_MUL, t, a + 2), a + 3);
  return ir_with(g, OP_ADD, ir_mul(g, factor, ir_mul(g, t, t)), 1);
}

static Node *cubic_far(Graph *g, Node *t, double a) {
  Node *rest = ir_with(g, OP_SUB, t, 2);
  return ir_mul(g, ir_with(g, OP_MUL, ir_with(g, OP_SUB, t, 1), a), ir_mul(g, rest, rest));
}

Node *filter_weight(Graph *g, const Filter *filter, Node *distance) {
  Node *t = ir_unary(g, OP_ABS, distance);
  if (filter->interpolation == SAMPLE_LINEAR)
    return ir_with(g, OP_MAX, ir_sub(g, ir_float(g, t->dtype, 1), t), 0);
  return ir_select(g, ir_with(g, OP_LE, t, 1), cubic_near(g, t, filter->cubic_slope),
                   cubic_far(g, ir_with(g, OP_MIN, t, 2), filter->cubic_slope));
}

Taps filter_taps(Graph *g, const Filter *filter, Node *coordinates, Sym *size) {
  bool nearest = filter->interpolation == SAMPLE_NEAREST;
  coordinates = clamp_finite(g, coordinates);
  Node *whole = ir_unary(g, nearest ? OP_ROUND : OP_FLOOR, coordinates);
  Node *one = ir_float(g, whole->dtype, 1);
  Node *past = ir_sub(g, coordinates, whole), *ahead = ir_sub(g, one, past);
  Taps taps = {.count = nearest ? 1 : 2, .size = size, .weight = {nearest ? one : ahead, past}};
  if (filter->interpolation == SAMPLE_CUBIC) {
    double a = filter->cubic_slope;
    taps = (Taps){.count = 4,
                  .size = size,
                  .weight = {cubic_far(g, ir_add(g, past, one), a), cubic_near(g, past, a),
                             cubic_near(g, ahead, a), cubic_far(g, ir_add(g, ahead, one), a)}};
  }
  for (int i = 0; i < taps.count; i++) {
    Node *index = ir_with(g, OP_ADD, ir_cast(g, whole, I64), i - (taps.count == 4));
    if (filter->outside == OUTSIDE_ZERO) taps.inside[i] = index_is_inside(g, index, size);
    taps.index[i] = filter->outside < OUTSIDE_MIRROR
                        ? clamp_index(g, index, size)
                        : mirror_index(g, index, size, filter->outside == OUTSIDE_MIRROR_CENTERS);
  }
  return taps;
}

Node *sample_maps(Graph *g, Op combine, Node *table, Node *map, const Taps *taps, int axes) {
  if (!axes) return ir_gather(g, table, ir_squeeze(g, map, axis_bit(ir_rank(map) - 1)), 0);
  int64_t elements = 1;
  for (int i = 0; i < axes; i++) elements *= taps[i].count;
  if (elements > MAX_SAMPLE_TAPS)
    ir_refuse(g, "a sample in %d axes is past the limit of %d elements", axes, MAX_SAMPLE_TAPS);
  Node *first = ir_mul(g, map, ir_sym(g, I64, taps->size)), *total = NULL;
  for (int i = 0; i < taps->count; i++) {
    Node *part =
        sample_maps(g, combine, table, ir_add(g, first, taps->index[i]), taps + 1, axes - 1);
    if (taps->inside[i]) part = ir_select(g, taps->inside[i], part, ir_int(g, part->dtype, 0));
    if (taps->count > 1)
      part = ir_mul(g, ir_cast(g, part, taps->weight[i]->dtype), taps->weight[i]);
    total = total ? ir_binary(g, combine, total, part) : part;
  }
  return total;
}

DType sampling_type(DType dtype) { return dtype == F32 || dtype_bits(dtype) <= 16 ? F32 : F64; }

Node *from_sampling_type(Graph *g, Node *x, DType dtype) {
  if (x->dtype == dtype || !dtype_is_integer(dtype)) return ir_cast(g, x, dtype);
  Node *lowest = ir_scalar(g, dtype, scalar_lowest(dtype));
  Node *highest = ir_scalar(g, dtype, scalar_highest(dtype));
  Node *above_lowest = ir_binary(g, OP_MAX, x, ir_cast(g, lowest, x->dtype));
  return ir_select(g, ir_binary(g, OP_LT, x, ir_cast(g, highest, x->dtype)),
                   ir_cast(g, above_lowest, dtype), highest);
}
