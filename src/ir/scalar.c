// Elementwise operations on the host, for constant folding and for arithmetic on sizes.
#include <math.h>

#include "ir/op.h"

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double (*const float_functions[OP_COUNT])(double) = {
    [OP_ABS] = fabs,    [OP_FLOOR] = floor, [OP_CEIL] = ceil,       [OP_ROUND] = nearbyint,
    [OP_SQRT] = sqrt,   [OP_EXP] = exp,     [OP_EXPM1] = expm1,     [OP_LOG] = log,
    [OP_LOG1P] = log1p, [OP_SIN] = sin,     [OP_COS] = cos,         [OP_TAN] = tan,
    [OP_ASIN] = asin,   [OP_ACOS] = acos,   [OP_ATAN] = atan,       [OP_SINH] = sinh,
    [OP_COSH] = cosh,   [OP_TANH] = tanh,   [OP_ASINH] = asinh,     [OP_ACOSH] = acosh,
    [OP_ATANH] = atanh, [OP_ERF] = erf,     [OP_SIGMOID] = sigmoid,
};

static double apply_float(Op op, double a, double b) {
  switch (op) {
    case OP_NEG: return -a;
    case OP_ADD: return a + b;
    case OP_SUB: return a - b;
    case OP_MUL: return a * b;
    case OP_DIV: return a / b;
    case OP_REM: return fmod(a, b);
    case OP_POW: return pow(a, b);
    case OP_MIN: return isnan(a) || a < b ? a : b;
    case OP_MAX: return isnan(a) || a > b ? a : b;
    case OP_EQ: return a == b;
    case OP_LT: return a < b;
    case OP_LE: return a <= b;
    default: return float_functions[op](a);
  }
}

static uint64_t apply_integer(Op op, DType dtype, uint64_t a, uint64_t b) {
  bool is_signed = dtype_is_signed(dtype);
  bool less = is_signed ? (int64_t)a < (int64_t)b : a < b;
  bool by_minus_one = is_signed && (int64_t)b == -1;
  switch (op) {
    case OP_NEG: return -a;
    case OP_ABS: return is_signed && (int64_t)a < 0 ? -a : a;
    case OP_NOT: return dtype == BOOL ? !a : ~a;
    case OP_ADD: return a + b;
    case OP_SUB: return a - b;
    case OP_MUL: return a * b;
    case OP_DIV:
      if (!b || by_minus_one) return a * b;
      return is_signed ? (uint64_t)((int64_t)a / (int64_t)b) : a / b;
    case OP_REM:
      if (!b || by_minus_one) return 0;
      return is_signed ? (uint64_t)((int64_t)a % (int64_t)b) : a % b;
    case OP_MIN: return less ? a : b;
    case OP_MAX: return less ? b : a;
    case OP_AND: return a & b;
    case OP_OR: return a | b;
    case OP_XOR: return a ^ b;
    case OP_SHL: return a << b % 64;
    case OP_SHR: return is_signed ? (uint64_t)((int64_t)a >> b % 64) : a >> b % 64;
    case OP_EQ: return a == b;
    case OP_LT: return less;
    case OP_LE: return less || a == b;
    default: return a;  // rounding
  }
}

Scalar scalar_apply(Op op, DType operand, DType result, Scalar a, Scalar b, Scalar c) {
  if (op == OP_SELECT) return a ? b : c;
  if (op == OP_CAST) return scalar_cast(a, operand, result);
  if (op == OP_BITCAST) return scalar_decode(scalar_encode(a, operand), result);
  if (!dtype_is_float(operand))
    return scalar_decode(apply_integer(op, operand, (uint64_t)a, (uint64_t)b), result);
  double answer = apply_float(op, scalar_as_double(a), scalar_as_double(b));
  return scalar_cast(scalar_of_double(answer), F64, result);
}

Scalar scalar_identity(Op combine, DType dtype) {
  if (combine == OP_MIN) return scalar_highest(dtype);
  if (combine == OP_MAX) return scalar_lowest(dtype);
  return scalar_cast(combine == OP_MUL, I64, dtype);
}
