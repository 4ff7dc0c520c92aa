// Arithmetic, comparison and logic.
#include <math.h>

#include "onnx/activations.h"
#include "onnx/indexing.h"
#include "onnx/registry.h"
#include "onnx/storage_types.h"

// Added to the Op of a row whose operands change places.
enum { SWAPPED = 1 << 16 };

static void claim_elementwise(Lowering *l) {
  attr_ignore(l, "consumed_inputs");  // a hint of opset 1
  claim(l);
}

// Claims an operator of two inputs, and gives the second. Before opset 7, the attribute `axis` says
// where its axes begin among those of the first.
static Node *claim_binary(Lowering *l) {
  const OnnxAttr *axis = attr_find(l, "axis", ATTR_INT);
  bool broadcasts = attr_int(l, "broadcast", 0);
  claim_elementwise(l);
  Node *b = input(l, 1);
  if (!axis || !broadcasts || !ir_rank(b)) return b;
  int rank = ir_rank(input(l, 0)), first = ir_axis(l->g, axis->ints[0], rank);
  while (first + ir_rank(b) < rank) b = ir_unsqueeze(l->g, b, -1);
  return b;
}

static Node *is_negative(Graph *g, Node *x) { return ir_with(g, OP_LT, x, 0); }
static Node *is_odd(Graph *g, Node *x) { return ir_cast(g, ir_with(g, OP_AND, x, 1), BOOL); }

static void lower_unary(Lowering *l) {
  claim_elementwise(l);
  output(l, 0, ir_unary(l->g, (Op)l->variant, input(l, 0)));
}

static void lower_log(Lowering *l) {
  claim_elementwise(l);
  output(l, 0, activation_log(l->g, input(l, 0)));
}

// Opset 9 lets it take integers.
static void lower_erf(Lowering *l) {
  claim(l);
  Node *x = input(l, 0), *real = dtype_is_float(x->dtype) ? x : ir_cast(l->g, x, F32);
  output(l, 0, ir_cast(l->g, ir_unary(l->g, OP_ERF, real), x->dtype));
}

static void lower_reciprocal(Lowering *l) {
  claim_elementwise(l);
  Node *x = input(l, 0);
  output(l, 0, ir_div(l->g, ir_float(l->g, x->dtype, 1), x));
}

static void lower_sign(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *is_positive = ir_binary(g, OP_LT, ir_float(g, x->dtype, 0), x);
  Node *rest = ir_select(g, is_negative(g, x), ir_int(g, x->dtype, -1), x);  // NaN stays
  output(l, 0, ir_select(g, is_positive, ir_int(g, x->dtype, 1), rest));
}

static void lower_binary(Lowering *l) {
  Node *b = claim_binary(l), *a = input(l, 0);
  Op op = (Op)(l->variant & ~SWAPPED);
  if (op == OP_DIV) b = ir_check_divisor(l->g, b);
  output(l, 0, l->variant & SWAPPED ? ir_binary(l->g, op, b, a) : ir_binary(l->g, op, a, b));
}

// By squaring. An exponent of 64 or more overflows every base but 0, 1 and -1, for which only its
// parity counts. So it is with a negative one, which gives 0 for the other bases.
static Node *integer_power(Graph *g, Node *base, Node *exponent) {
  enum { BITS = 6, LIMIT = (1 << BITS) - 1 };
  Node *is_inverse = is_negative(g, exponent), *one = ir_int(g, base->dtype, 1);
  Node *is_small = ir_with(g, OP_EQ, ir_with(g, OP_SHR, exponent, BITS), 0);
  Node *bits = ir_select(g, is_small, exponent, ir_with(g, OP_OR, exponent, LIMIT - 1));
  Node *power = one, *square = base;
  for (int bit = 0; bit < BITS; bit++, square = ir_mul(g, square, square))
    power = ir_select(g, ir_with(g, OP_AND, bits, 1 << bit), ir_mul(g, power, square), power);
  Node *is_unit = ir_binary(g, OP_EQ, ir_unary(g, OP_ABS, base), one);
  return ir_select(g, is_inverse, ir_select(g, is_unit, power, ir_int(g, base->dtype, 0)), power);
}

static Node *float_power(Graph *g, Node *base, Node *exponent) {
  if (ir_is_number(exponent, 2))
    return ir_binary(g, OP_POW, base, ir_cast(g, exponent, base->dtype));
  bool needs_double = base->dtype == F64 || exponent->dtype == F64 || !dtype_is_float(base->dtype);
  DType real = needs_double ? F64 : F32;
  Node *x = ir_cast(g, base, real), *y = ir_cast(g, exponent, real);
  // A cube, as in GELU, is much cheaper this way.
  if (ir_is_number(y, 3)) return ir_mul(g, ir_binary(g, OP_POW, x, ir_with(g, OP_SUB, y, 1)), x);
  Node *power = ir_binary(g, OP_POW, x, y);
  if (dtype_is_float(exponent->dtype)) return power;
  // A large integer loses its parity as a float.
  Node *negative = ir_unary(g, OP_NEG, ir_unary(g, OP_ABS, power));
  return ir_select(g, is_odd(g, exponent), ir_select(g, is_negative(g, x), negative, power), power);
}

// A GPU's pow may fall one unit short of a whole result, which truncation would make an error of 1.
static Node *snap_to_whole(Graph *g, Node *x) {
  Node *whole = ir_unary(g, OP_ROUND, x), *miss = ir_unary(g, OP_ABS, ir_sub(g, x, whole));
  return ir_select(
      g, ir_binary(g, OP_LE, miss, ir_with(g, OP_MUL, ir_unary(g, OP_ABS, whole), 0x1p-51)), whole,
      x);
}

static void lower_pow(Lowering *l) {
  Node *exponent = claim_binary(l), *base = input(l, 0);
  bool is_exact = dtype_is_integer(base->dtype) && dtype_is_integer(exponent->dtype);
  Node *power = (is_exact ? integer_power : float_power)(l->g, base, exponent);
  if (!is_exact && dtype_is_integer(base->dtype)) power = snap_to_whole(l->g, power);
  output(l, 0, ir_cast(l->g, power, base->dtype));
}

// From the remainder with the sign of the dividend, that with the sign of `divisor`.
static Node *floored_remainder(Graph *g, Node *rest, Node *divisor) {
  Node *downward = is_negative(g, divisor);
  Node *signs_differ = ir_binary(g, OP_XOR, is_negative(g, rest), downward);
  Node *zero = ir_select(g, downward, ir_float(g, rest->dtype, -0.0), ir_float(g, rest->dtype, 0));
  return ir_select(g, ir_with(g, OP_EQ, rest, 0), zero,
                   ir_select(g, signs_differ, ir_add(g, rest, divisor), rest));
}

static void lower_mod(Lowering *l) {
  bool truncates = attr_int(l, "fmod", 0);
  claim(l);
  Node *divisor = ir_check_divisor(l->g, input(l, 1));
  Node *rest = ir_binary(l->g, OP_REM, input(l, 0), divisor);
  bool is_done = truncates || dtype_is_unsigned(rest->dtype);
  output(l, 0, is_done ? rest : floored_remainder(l->g, rest, divisor));
}

// A count that is negative, or the width or more, shifts every bit out.
static void lower_bit_shift(Lowering *l) {
  Op op = attr_choice(l, "direction", (const char *[]){"LEFT", "RIGHT", NULL}) ? OP_SHR : OP_SHL;
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *count = input(l, 1);
  int last = dtype_bits(x->dtype) - 1;
  Node *valid = ir_with(g, OP_AND, count, last), *fill = ir_int(g, x->dtype, 0);
  if (op == OP_SHR && dtype_is_signed(x->dtype)) fill = ir_with(g, OP_SHR, x, last);
  output(l, 0, ir_select(g, ir_binary(g, OP_EQ, valid, count), ir_binary(g, op, x, valid), fill));
}

// Combines inputs `from` to `to` - 1 as a tree, which keeps expressions shallow and sums accurate.
static Node *combine_inputs(Lowering *l, Op op, DType dtype, int from, int to) {
  if (to - from <= 1) return ir_cast(l->g, input(l, from), dtype);
  int middle = (from + to + 1) / 2;
  Node *first = combine_inputs(l, op, dtype, from, middle);
  return ir_binary(l->g, op, first, combine_inputs(l, op, dtype, middle, to));
}

// Mean has OP_DIV in its row.
static void lower_variadic(Lowering *l) {
  claim_elementwise(l);
  int count = input_count(l);
  bool is_mean = l->variant == OP_DIV, accumulates = is_mean || (l->variant == OP_ADD && count > 2);
  DType dtype = input(l, 0)->dtype;
  Node *y = combine_inputs(l, is_mean ? OP_ADD : (Op)l->variant,
                           accumulates ? dtype_accumulator(dtype) : dtype, 0, count);
  output(l, 0, ir_cast(l->g, is_mean ? ir_with(l->g, OP_DIV, y, count) : y, dtype));
}

// A bound is an attribute before opset 11. One that is left out is the last finite value.
static Node *clip_bound(Lowering *l, const OnnxAttr *attribute, int index, Scalar extreme) {
  DType dtype = input_type(l, 0);
  if (attribute) return ir_float(l->g, dtype, attribute->floats[0]);
  if (dtype_is_float(dtype)) extreme = scalar_decode(scalar_encode(extreme, dtype) - 1, dtype);
  return has_input(l, index) ? scalar_input(l, index) : ir_scalar(l->g, dtype, extreme);
}

static void lower_clip(Lowering *l) {
  const OnnxAttr *low = attr_find(l, "min", ATTR_FLOAT), *high = attr_find(l, "max", ATTR_FLOAT);
  claim_elementwise(l);
  Node *x = input(l, 0);
  x = ir_binary(l->g, OP_MAX, x, clip_bound(l, low, 1, scalar_lowest(x->dtype)));
  output(l, 0, ir_binary(l->g, OP_MIN, x, clip_bound(l, high, 2, scalar_highest(x->dtype))));
}

static void lower_where(Lowering *l) {
  claim(l);
  output(l, 0, ir_select(l->g, input(l, 0), input(l, 1), input(l, 2)));
}

static void lower_is_nan(Lowering *l) {
  claim(l);
  output(l, 0, ir_is_nan(l->g, storage_decode(l->g, input(l, 0), input_type(l, 0))));
}

static void lower_is_inf(Lowering *l) {
  bool negative = attr_int(l, "detect_negative", 1), positive = attr_int(l, "detect_positive", 1);
  claim(l);
  Graph *g = l->g;
  Node *x = storage_decode(g, input(l, 0), input_type(l, 0));
  if (negative) x = ir_unary(g, positive ? OP_ABS : OP_NEG, x);
  output(l, 0,
         negative || positive ? ir_with(g, OP_EQ, x, INFINITY) : ir_full(g, BOOL, x->shape, 0));
}

static void lower_is_all_finite(Lowering *l) {
  bool only_inf = attr_int(l, "isinf_only", 0), only_nan = attr_int(l, "isnan_only", 0);
  if (only_inf && only_nan) decline(l, "isinf_only and isnan_only are both set");
  claim(l);
  Graph *g = l->g;
  Node *all = ir_int(g, BOOL, 1);
  for (int i = 0; i < input_count(l); i++) {
    Node *size = ir_unary(g, OP_ABS, input(l, i));
    Node *ok = only_inf ? ir_unary(g, OP_NOT, ir_with(g, OP_EQ, size, INFINITY))
                        : ir_with(g, only_nan ? OP_LE : OP_LT, size, INFINITY);
    ok = ir_reduce(g, OP_MIN, ok, axes_from(0, ir_rank(ok)));
    all = ir_binary(g, OP_AND, all, ir_reshape(g, ok, SCALAR_SHAPE));
  }
  output(l, 0, all);
}

const OnnxOp elementwise_ops[] = {
    {"", "Abs", 1, OPSET_REVIEWED, 1, lower_unary, OP_ABS},
    {"", "Neg", 1, OPSET_REVIEWED, 1, lower_unary, OP_NEG},
    {"", "Not", 1, OPSET_REVIEWED, 1, lower_unary, OP_NOT},
    {"", "Floor", 1, OPSET_REVIEWED, 1, lower_unary, OP_FLOOR},
    {"", "Ceil", 1, OPSET_REVIEWED, 1, lower_unary, OP_CEIL},
    {"", "Round", 11, OPSET_REVIEWED, 1, lower_unary, OP_ROUND},
    {"", "Sqrt", 1, OPSET_REVIEWED, 1, lower_unary, OP_SQRT},
    {"", "Exp", 1, OPSET_REVIEWED, 1, lower_unary, OP_EXP},
    {"", "Log", 1, OPSET_REVIEWED, 1, lower_log},
    {"", "Sin", 7, OPSET_REVIEWED, 1, lower_unary, OP_SIN},
    {"", "Cos", 7, OPSET_REVIEWED, 1, lower_unary, OP_COS},
    {"", "Tan", 7, OPSET_REVIEWED, 1, lower_unary, OP_TAN},
    {"", "Asin", 7, OPSET_REVIEWED, 1, lower_unary, OP_ASIN},
    {"", "Acos", 7, OPSET_REVIEWED, 1, lower_unary, OP_ACOS},
    {"", "Atan", 7, OPSET_REVIEWED, 1, lower_unary, OP_ATAN},
    {"", "Sinh", 9, OPSET_REVIEWED, 1, lower_unary, OP_SINH},
    {"", "Cosh", 9, OPSET_REVIEWED, 1, lower_unary, OP_COSH},
    {"", "Asinh", 9, OPSET_REVIEWED, 1, lower_unary, OP_ASINH},
    {"", "Acosh", 9, OPSET_REVIEWED, 1, lower_unary, OP_ACOSH},
    {"", "Atanh", 9, OPSET_REVIEWED, 1, lower_unary, OP_ATANH},
    {"", "BitwiseNot", 18, OPSET_REVIEWED, 1, lower_unary, OP_NOT},
    {"", "Erf", 9, OPSET_REVIEWED, 1, lower_erf},
    {"", "Reciprocal", 1, OPSET_REVIEWED, 1, lower_reciprocal},
    {"", "Sign", 9, OPSET_REVIEWED, 1, lower_sign},
    {"", "Add", 1, OPSET_REVIEWED, 2, lower_binary, OP_ADD},
    {"", "Sub", 1, OPSET_REVIEWED, 2, lower_binary, OP_SUB},
    {"", "Mul", 1, OPSET_REVIEWED, 2, lower_binary, OP_MUL},
    {"", "Div", 1, OPSET_REVIEWED, 2, lower_binary, OP_DIV},
    {"", "And", 1, OPSET_REVIEWED, 2, lower_binary, OP_AND},
    {"", "Or", 1, OPSET_REVIEWED, 2, lower_binary, OP_OR},
    {"", "Xor", 1, OPSET_REVIEWED, 2, lower_binary, OP_XOR},
    {"", "BitwiseAnd", 18, OPSET_REVIEWED, 2, lower_binary, OP_AND},
    {"", "BitwiseOr", 18, OPSET_REVIEWED, 2, lower_binary, OP_OR},
    {"", "BitwiseXor", 18, OPSET_REVIEWED, 2, lower_binary, OP_XOR},
    {"", "Equal", 1, OPSET_REVIEWED, 2, lower_binary, OP_EQ},
    {"", "Less", 1, OPSET_REVIEWED, 2, lower_binary, OP_LT},
    {"", "LessOrEqual", 12, OPSET_REVIEWED, 2, lower_binary, OP_LE},
    {"", "Greater", 1, OPSET_REVIEWED, 2, lower_binary, OP_LT | SWAPPED},
    {"", "GreaterOrEqual", 12, OPSET_REVIEWED, 2, lower_binary, OP_LE | SWAPPED},
    {"", "Pow", 1, OPSET_REVIEWED, 2, lower_pow},
    {"", "Mod", 10, OPSET_REVIEWED, 2, lower_mod},
    {"", "BitShift", 11, OPSET_REVIEWED, 2, lower_bit_shift},
    {"", "Max", 1, OPSET_REVIEWED, ANY_COUNT, lower_variadic, OP_MAX},
    {"", "Min", 1, OPSET_REVIEWED, ANY_COUNT, lower_variadic, OP_MIN},
    {"", "Sum", 1, OPSET_REVIEWED, ANY_COUNT, lower_variadic, OP_ADD},
    {"", "Mean", 1, OPSET_REVIEWED, ANY_COUNT, lower_variadic, OP_DIV},
    {"", "Clip", 1, OPSET_REVIEWED, 3, lower_clip},
    {"", "Where", 9, OPSET_REVIEWED, 3, lower_where},
    {"", "IsNaN", 9, OPSET_REVIEWED, 1, lower_is_nan, .flags = TAKES_STORAGE},
    {"", "IsInf", 10, OPSET_REVIEWED, 1, lower_is_inf, .flags = TAKES_STORAGE},
    {MICROSOFT, "IsAllFinite", 1, 1, ANY_COUNT, lower_is_all_finite},
    {0},
};
