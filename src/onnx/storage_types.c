// Small floats are decoded through a table of all their values, which is one node, and encoded by
// arithmetic on the bits of a float32 or float64.
#include "onnx/storage_types.h"

#include <math.h>

// Codes are given without their sign. Where `nan` is the sign bit alone, there is no -0.
typedef struct {
  int fraction_bits, bias;
  int largest, overflow, nan;  // `overflow` is what a larger value becomes without saturation
} Format;

static const Format formats[DTYPE_COUNT] = {
    [F8E4M3FN] = {3, 7, 0x7E, 0x7F, 0x7F},
    [F8E4M3FNUZ] = {3, 8, 0x7F, 0x80, 0x80},
    [F8E5M2] = {2, 15, 0x7B, 0x7C, 0x7E},
    [F8E5M2FNUZ] = {2, 16, 0x7F, 0x80, 0x80},
    [F8E8M0] = {0, 127, 0xFE, 0xFF, 0xFF},
    [F4E2M1] = {1, 1, 0x7, 0x7, 0x8},  // it has no NaN, which becomes -0
};

bool storage_is_float(DType dtype) { return dtype_is_storage(dtype) && formats[dtype].bias; }

static int sign_bit(DType dtype) { return 1 << (dtype_bits(dtype) - 1); }
static bool lacks_negative_zero(DType t) { return t == F8E4M3FNUZ || t == F8E5M2FNUZ; }

static float value_of_code(int code, DType dtype) {
  const Format *format = &formats[dtype];
  if (dtype == F8E8M0) return code == format->nan ? NAN : ldexpf(1, code - format->bias);
  if (lacks_negative_zero(dtype) && code == format->nan) return NAN;
  int magnitude = code & (sign_bit(dtype) - 1), unit = 1 << format->fraction_bits;
  int field = magnitude / unit;
  float value = ldexpf((float)(magnitude % unit + (field ? unit : 0)),
                       (field ? field : 1) - format->bias - format->fraction_bits);
  if (magnitude > format->largest)
    value = dtype == F8E5M2 && magnitude == format->overflow ? INFINITY : NAN;
  return code & sign_bit(dtype) ? -value : value;
}

Node *storage_decode(Graph *g, Node *x, DType dtype) {
  if (!storage_is_float(dtype)) return x;
  float values[256];  // for every byte, so that no index can be out of range
  for (int code = 0; code < COUNT_OF(values); code++) values[code] = value_of_code(code, dtype);
  Node *table = ir_table(g, F32, SHAPE(sym_int(g, COUNT_OF(values))), values);
  return ir_gather(g, table, ir_cast(g, x, I32), 0);
}

// A float32 or float64, taken apart.
typedef struct {
  int fraction_bits, bias;
  Node *is_nan, *is_negative, *magnitude;
  Node *bits;  // of the magnitude, unsigned
} Source;

static Node *with_int(Graph *g, Op op, Node *a, int64_t b) {
  return ir_binary(g, op, a, ir_int(g, a->dtype, b));
}

static Node *where_code(Graph *g, Node *condition, int code, Node *otherwise) {
  return ir_select(g, condition, ir_int(g, otherwise->dtype, code), otherwise);
}

static Source take_apart(Graph *g, Node *x) {
  bool is_double = x->dtype == F64;
  x = ir_cast(g, x, is_double ? F64 : F32);
  Node *magnitude = ir_unary(g, OP_ABS, x);
  return (Source){
      is_double ? 52 : 23, is_double ? 1023 : 127,
      ir_is_nan(g, x),     ir_with(g, OP_LT, ir_bitcast(g, x, is_double ? I64 : I32), 0),
      magnitude,           ir_bitcast(g, magnitude, is_double ? U64 : U32)};
}

// The code of the nearest magnitude, as if the format's exponent had no upper limit.
static Node *nearest_code(Graph *g, const Source *x, const Format *format) {
  int dropped = x->fraction_bits - format->fraction_bits;
  Node *is_odd = ir_with(g, OP_AND, ir_with(g, OP_SHR, x->bits, dropped), 1);
  Node *nudged = with_int(g, OP_ADD, ir_add(g, x->bits, is_odd), ((int64_t)1 << (dropped - 1)) - 1);
  Node *normal = ir_with(g, OP_SUB, ir_with(g, OP_SHR, nudged, dropped),
                         (x->bias - format->bias) << format->fraction_bits);
  Node *steps =
      ir_with(g, OP_MUL, x->magnitude, ldexp(1, format->bias - 1 + format->fraction_bits));
  return ir_select(g, ir_with(g, OP_LT, x->magnitude, ldexp(1, 1 - format->bias)),
                   ir_cast(g, ir_unary(g, OP_ROUND, steps), normal->dtype), normal);
}

static Node *encode_float(Graph *g, const Source *x, DType dtype, bool saturate) {
  const Format *format = &formats[dtype];
  // The overflow code follows the largest.
  Node *code =
      ir_with(g, OP_MIN, nearest_code(g, x, format), saturate ? format->largest : format->overflow);
  code = where_code(g, x->is_nan, format->nan, ir_cast(g, code, U8));
  Node *has_sign = x->is_negative;
  if (lacks_negative_zero(dtype)) has_sign = ir_binary(g, OP_AND, has_sign, ir_cast(g, code, BOOL));
  return ir_select(g, has_sign, ir_with(g, OP_OR, code, sign_bit(dtype)), code);
}

// float8e8m0 holds the powers of two from 2^-127 to 2^127.
static Node *encode_power(Graph *g, const Source *x, Encoding encoding) {
  const Format *format = &formats[F8E8M0];
  int64_t unit = (int64_t)1 << x->fraction_bits, offset = (x->bias - format->bias) * unit;
  int64_t lowest = offset ? offset : unit / 2, highest = offset + format->largest * unit;
  Node *clamped = with_int(g, OP_MIN, with_int(g, OP_MAX, x->bits, lowest), highest);
  Node *fixed = with_int(g, OP_SUB, clamped, offset);  // the code, and a fraction
  if (!offset)                                         // float32 is subnormal below 2^-126
    fixed = ir_binary(g, OP_MIN, fixed, with_int(g, OP_SUB, ir_add(g, fixed, fixed), unit));
  int64_t nudges[] = {[ROUND_UP] = unit - 1, [ROUND_DOWN] = 0, [ROUND_NEAREST] = unit / 2};
  fixed = with_int(g, OP_ADD, fixed, nudges[encoding.rounding]);
  Node *code = ir_cast(g, ir_with(g, OP_SHR, fixed, x->fraction_bits), U8);
  Node *is_outside = ir_unary(g, OP_NOT, ir_binary(g, OP_EQ, clamped, x->bits));
  return where_code(g, encoding.saturate ? x->is_nan : is_outside, format->nan, code);
}

Node *storage_of_bits(Graph *g, Node *x, DType dtype) {
  DType carrier = dtype_carrier(dtype);
  x = ir_cast(g, x, carrier);
  if (dtype_bits(dtype) == 8) return x;
  x = ir_with(g, OP_AND, x, (1 << dtype_bits(dtype)) - 1);
  if (carrier == U8) return x;
  return ir_with(g, OP_SUB, ir_with(g, OP_XOR, x, sign_bit(dtype)), sign_bit(dtype));
}

Node *storage_encode(Graph *g, Node *x, DType dtype, Encoding encoding) {
  if (!dtype_is_storage(dtype)) return ir_cast(g, x, dtype);
  if (!storage_is_float(dtype))
    return storage_of_bits(g, ir_cast(g, ir_unary(g, OP_ROUND, x), I32), dtype);
  Source source = take_apart(g, x);
  return dtype == F8E8M0 ? encode_power(g, &source, encoding)
                         : encode_float(g, &source, dtype, encoding.saturate);
}
