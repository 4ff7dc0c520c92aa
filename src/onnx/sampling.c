// Interpolation filters, as gathers with weights.
#include "onnx/sampling.h"

// The most elements in one sample, each of which is a gather of its own.
enum { MAX_SAMPLE_TAPS = 1024 };

Node *clamp_between(Graph *g, Node *x, Node *lowest, Node *highest) {
  return ir_select(g, ir_binary(g, OP_LT, lowest, x), ir_binary(g, OP_MIN, x, highest), lowest);
}

Node *clamp_finite(Graph *g, Node *x) {
  return clamp_between(g, x, ir_int(g, x->dtype, -MAX_ELEMENTS), ir_int(g, x->dtype, MAX_ELEMENTS));
}

Node *whole_number(Graph *g, Node *x) {
  return ir_cast(g, ir_unary(g, OP_FLOOR, clamp_finite(g, x)), I64);
}

Node *filter_weight(Graph *g, const Filter *filter, Node *distance) {
  Node *t = ir_unary(g, OP_ABS, distance);
  if (filter->interpolation == SAMPLE_LINEAR)
    return ir_with(g, OP_MAX, ir_sub(g, ir_float(g, t->dtype, 1), t), 0);
  double a = filter->cubic_slope;
  Node *near = ir_mul(g, ir_with(g, OP_SUB, ir_with(g, OP_MUL, t, a + 2), a + 3), ir_mul(g, t, t));
  Node *rest = ir_with(g, OP_MIN, ir_with(g, OP_SUB, t, 2), 0);
  Node *far = ir_mul(g, ir_with(g, OP_MUL, ir_with(g, OP_SUB, t, 1), a), ir_mul(g, rest, rest));
  return ir_select(g, ir_with(g, OP_LE, t, 1), ir_with(g, OP_ADD, near, 1), far);
}

Taps filter_taps(Graph *g, const Filter *filter, const Points *points) {
  static const int widths[] = {[SAMPLE_NEAREST] = 1, [SAMPLE_LINEAR] = 2, [SAMPLE_CUBIC] = 4};
  int width = widths[filter->interpolation], rank = ir_rank(points->place[0]) + 1;
  Taps taps = {1, points->map, ir_float(g, points->place[0]->dtype, 1), ir_int(g, BOOL, 1)};
  for (int i = 0; i < points->axes; i++)
    if ((taps.count *= width) > MAX_SAMPLE_TAPS)
      ir_refuse(g, "a sample in %d axes is past the limit of %d elements", points->axes,
                MAX_SAMPLE_TAPS);
  Node *number = ir_iota_along(g, I64, sym_int(g, taps.count), 0, rank);
  for (int i = 0; i < points->axes; i++, number = ir_with(g, OP_DIV, number, width)) {
    Sym *size = points->size[i];
    Node *offset = ir_with(g, OP_SUB, ir_with(g, OP_REM, number, width), width == 4);
    Node *whole = ir_unary(g, width == 1 ? OP_ROUND : OP_FLOOR, points->place[i]);
    Node *index = ir_add(g, ir_cast(g, whole, I64), offset);
    offset = ir_cast(g, offset, whole->dtype);
    if (filter->outside == OUTSIDE_ZERO) {
      Node *last = ir_sym(g, whole->dtype, sym_plus(g, size, -1));
      Node *inside = lies_between(g, ir_add(g, whole, offset), ir_int(g, whole->dtype, 0), last);
      taps.inside = ir_binary(g, OP_AND, taps.inside, inside);
    }
    index = filter->outside < OUTSIDE_MIRROR
                ? clamp_index(g, index, size)
                : mirror_index(g, index, size, filter->outside == OUTSIDE_MIRROR_CENTERS);
    taps.index = ir_add(g, ir_mul(g, taps.index, ir_sym(g, I64, size)), index);
    if (width == 1) continue;
    Node *distance = ir_sub(g, ir_sub(g, points->place[i], whole), offset);
    taps.weight = ir_mul(g, taps.weight, filter_weight(g, filter, distance));
  }
  return taps;
}

Node *tap_of(Graph *g, Node *taps, int number) {
  return ir_squeeze(g, ir_part(g, taps, 0, number, 1), axis_bit(0));
}

Node *sample_maps(Graph *g, Op combine, Node *table, const Filter *filter, const Points *points) {
  Taps taps = filter_taps(g, filter, points);
  Node *total = NULL;
  for (int i = 0; i < taps.count; i++) {
    Node *row = tap_of(g, taps.index, i);
    Node *part = ir_gather(g, table, ir_squeeze(g, row, axis_bit(ir_rank(row) - 1)), 0);
    if (filter->outside == OUTSIDE_ZERO)
      part = ir_select(g, tap_of(g, taps.inside, i), part, ir_int(g, part->dtype, 0));
    if (taps.count > 1)
      part = ir_mul(g, ir_cast(g, part, taps.weight->dtype), tap_of(g, taps.weight, i));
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
