// Operators that make a tensor from sizes and positions.
#include <inttypes.h>

#include "onnx/indexing.h"
#include "onnx/registry.h"

static void lower_constant_of_shape(Lowering *l) {
  const OnnxAttr *attr = attr_find(l, "value", ATTR_TENSOR);
  claim(l);
  Graph *g = l->g;
  Node *value = attr ? tensor_node(g, &attr->tensor) : ir_float(g, F32, 0);
  output(l, 0, ir_broadcast(g, ir_reshape(g, value, SCALAR_SHAPE), read_shape(l, input(l, 0))));
}

static Sym *integer_steps(Lowering *l, Node *start, Node *limit, Node *delta) {
  Graph *g = l->g;
  Sym *first = read_sym(l, start), *end = read_sym(l, limit), *step = read_sym(l, delta);
  Sym *zero = sym_int(g, 0);
  bool falls = guard_negative(g, step);
  Sym *low = falls ? end : first, *high = falls ? first : end;
  if (!guard_less(g, low, high)) return zero;
  int64_t span;
  if (__builtin_sub_overflow(high->value, low->value, &span) || step->value == INT64_MIN)
    ir_refuse(g, "a range past the limit of 2^63 - 1 from start to limit");
  Sym *gaps = sym_plus(g, sym_sub(g, high, low), -1);
  return sym_plus(g, sym_div(g, gaps, falls ? sym_sub(g, zero, step) : step), 1);
}

static Sym *float_steps(Lowering *l, Node *start, Node *limit, Node *delta) {
  Graph *g = l->g;
  Node *span = ir_sub(g, ir_cast(g, limit, F64), ir_cast(g, start, F64));
  Node *steps = ir_unary(g, OP_CEIL, ir_div(g, span, ir_cast(g, delta, F64)));
  if (!guard(g, read_sym(l, ir_with(g, OP_LE, steps, MAX_DIMENSION))))
    ir_fail(g, "the number of elements is not a number, or past the limit of 2^31 - 1");
  return read_sym(l, ir_with(g, OP_MAX, steps, 0));
}

static void lower_range(Lowering *l) {
  DType stash = (DType)attr_int(l, "stash_type", F32), dtype = input_type(l, 0);
  if (dtype_is_half(dtype) && !dtype_is_float(stash)) decline(l, "stash_type is no float type");
  claim(l);
  Graph *g = l->g;
  Node *start = read_node(l, scalar_input(l, 0)), *limit = read_node(l, scalar_input(l, 1));
  Node *delta = read_node(l, scalar_input(l, 2));
  if (guard(g, read_sym(l, ir_with(g, OP_EQ, delta, 0)))) ir_fail(g, "delta is 0");
  Sym *count = (dtype_is_float(dtype) ? float_steps : integer_steps)(l, start, limit, delta);
  DType wide = dtype_is_half(dtype) ? stash : dtype;
  Node *offsets = ir_mul(g, ir_iota(g, wide, count), ir_cast(g, delta, wide));
  output(l, 0, ir_cast(g, ir_add(g, offsets, ir_cast(g, start, wide)), dtype));
}

// Whether each place in the last two axes of `x` relates to diagonal `k` as `comparison` says:
// with the diagonal on its left or, if `swapped`, on its right.
static Node *diagonal_mask(Graph *g, Node *x, Node *k, Op comparison, bool swapped) {
  k = ir_with(g, OP_MAX, ir_with(g, OP_MIN, k, MAX_DIMENSION), -MAX_DIMENSION);
  Node *diagonal = ir_add(g, ir_iota_along(g, I64, ir_dim(g, x, -2), 0, 2), k);
  Node *column = ir_iota(g, I64, ir_dim(g, x, -1));
  return ir_binary(g, comparison, swapped ? column : diagonal, swapped ? diagonal : column);
}

static void lower_eye_like(Lowering *l) {
  int64_t k = attr_int(l, "k", 0);
  attr_ignore(l, "dtype");  // it is the type of the output
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  if (ir_rank(x) != 2) ir_fail(g, "shape %s does not have 2 axes", shape_text(g, &x->shape));
  output(l, 0, ir_cast(g, diagonal_mask(g, x, ir_int(g, I64, k), OP_EQ, false), output_type(l, 0)));
}

static void lower_trilu(Lowering *l) {
  bool upper = attr_int(l, "upper", 1);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *k = has_input(l, 1) ? scalar_input(l, 1) : ir_int(g, I64, 0);
  output(l, 0, ir_select(g, diagonal_mask(g, x, k, OP_LE, !upper), x, ir_int(g, x->dtype, 0)));
}

static void lower_one_hot(Lowering *l) {
  int64_t axis = attr_int(l, "axis", -1);
  claim(l);
  Graph *g = l->g;
  Node *indices = input(l, 0), *values = ir_flatten(g, input(l, 2), 0, ir_rank(input(l, 2)));
  Sym *depth = read_sym(l, input(l, 1));
  if (guard_less(g, depth, sym_int(g, 1))) ir_fail(g, "depth is %" PRId64, depth->value);
  if (!guard_is(g, ir_size(g, values), 2)) ir_fail(g, "values does not have 2 elements");
  int rank = ir_rank(indices) + 1, at = ir_axis(g, axis, rank);
  bool may_be_negative = !dtype_is_unsigned(indices->dtype);
  indices = ir_unsqueeze(g, ir_cast(g, indices, I64), at);
  if (may_be_negative)
    indices = ir_select(g, ir_with(g, OP_LT, indices, 0), ir_add(g, indices, ir_sym(g, I64, depth)),
                        indices);
  Node *hot = ir_binary(g, OP_EQ, indices, ir_iota_along(g, I64, depth, at, rank));
  output(l, 0, ir_select(g, hot, ir_part(g, values, 0, 1, 1), ir_part(g, values, 0, 0, 1)));
}

const OnnxOp generate_ops[] = {
    {"", "ConstantOfShape", 9, OPSET_REVIEWED, 1, lower_constant_of_shape, .flags = TAKES_STORAGE},
    {"", "Range", 11, OPSET_REVIEWED, 3, lower_range},
    {"", "EyeLike", 9, OPSET_REVIEWED, 1, lower_eye_like},
    {"", "Trilu", 14, OPSET_REVIEWED, 2, lower_trilu},
    {MICROSOFT, "Trilu", 1, 1, 2, lower_trilu},
    {"", "OneHot", 9, OPSET_REVIEWED, 3, lower_one_hot},
    {0},
};
