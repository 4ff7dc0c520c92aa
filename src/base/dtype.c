#include "base/dtype.h"

#include <math.h>
#include <string.h>

typedef struct {
  const char *name;
  int bits;
  DType carrier;
} Description;

static const Description descriptions[DTYPE_COUNT] = {
    [DTYPE_NONE] = {"an unknown type", 0, DTYPE_NONE},
    [F32] = {"float32", 32, F32},
    [U8] = {"uint8", 8, U8},
    [I8] = {"int8", 8, I8},
    [U16] = {"uint16", 16, U16},
    [I16] = {"int16", 16, I16},
    [I32] = {"int32", 32, I32},
    [I64] = {"int64", 64, I64},
    [STRING] = {"string", 0, DTYPE_NONE},
    [BOOL] = {"bool", 8, BOOL},
    [F16] = {"float16", 16, F16},
    [F64] = {"float64", 64, F64},
    [U32] = {"uint32", 32, U32},
    [U64] = {"uint64", 64, U64},
    [C64] = {"complex64", 64, DTYPE_NONE},
    [C128] = {"complex128", 128, DTYPE_NONE},
    [BF16] = {"bfloat16", 16, BF16},
    [F8E4M3FN] = {"float8e4m3fn", 8, U8},
    [F8E4M3FNUZ] = {"float8e4m3fnuz", 8, U8},
    [F8E5M2] = {"float8e5m2", 8, U8},
    [F8E5M2FNUZ] = {"float8e5m2fnuz", 8, U8},
    [U4] = {"uint4", 4, U8},
    [I4] = {"int4", 4, I8},
    [F4E2M1] = {"float4e2m1", 4, U8},
    [F8E8M0] = {"float8e8m0", 8, U8},
    [U2] = {"uint2", 2, U8},
    [I2] = {"int2", 2, I8},
};

static const Description *describe(DType dtype) {
  return &descriptions[(unsigned)dtype < DTYPE_COUNT ? dtype : DTYPE_NONE];
}

const char *dtype_name(DType dtype) { return describe(dtype)->name; }
int dtype_bits(DType dtype) { return describe(dtype)->bits; }
DType dtype_carrier(DType dtype) { return describe(dtype)->carrier; }
bool dtype_is_float(DType t) { return t == F32 || t == F64 || dtype_is_half(t); }
bool dtype_is_signed(DType t) { return t == I8 || t == I16 || t == I32 || t == I64; }
bool dtype_is_unsigned(DType t) { return t == U8 || t == U16 || t == U32 || t == U64; }

Scalar scalar_of_double(double value) {
  Scalar scalar;
  memcpy(&scalar, &value, sizeof scalar);
  return scalar;
}

double scalar_as_double(Scalar scalar) {
  double value;
  memcpy(&value, &scalar, sizeof value);
  return value;
}

// The layout of an IEEE type narrower than a double.
typedef struct {
  int fraction_bits, bias;
  uint64_t sign, infinity;
} Format;

static Format format_of(DType dtype) {
  int fraction_bits = dtype == F32 ? 23 : dtype == F16 ? 10 : 7;
  int bias = dtype == F16 ? 15 : 127;
  return (Format){fraction_bits, bias, (uint64_t)1 << (dtype_bits(dtype) - 1),
                  (uint64_t)(2 * bias + 1) << fraction_bits};
}

static uint64_t encode_float(double value, Format format) {
  uint64_t sign = signbit(value) ? format.sign : 0;
  if (isnan(value)) return sign | format.infinity | (uint64_t)1 << (format.fraction_bits - 1);
  if (isinf(value)) return sign | format.infinity;
  int exponent = value == 0 ? 1 - format.bias : ilogb(value);
  if (exponent < 1 - format.bias) exponent = 1 - format.bias;
  // The significand's leading bit carries into the exponent field.
  uint64_t bits = ((uint64_t)(exponent + format.bias - 1) << format.fraction_bits) +
                  (uint64_t)nearbyint(ldexp(fabs(value), format.fraction_bits - exponent));
  return sign | (bits < format.infinity ? bits : format.infinity);
}

static double decode_float(uint64_t bits, Format format) {
  uint64_t magnitude = bits & (format.sign - 1), unit = (uint64_t)1 << format.fraction_bits;
  int field = (int)(magnitude >> format.fraction_bits);
  double value = ldexp((double)(magnitude % unit + (field ? unit : 0)),
                       (field ? field : 1) - format.bias - format.fraction_bits);
  if (magnitude >= format.infinity) value = magnitude == format.infinity ? INFINITY : NAN;
  return bits & format.sign ? -value : value;
}

uint64_t scalar_encode(Scalar scalar, DType dtype) {
  if (dtype_bits(dtype) == 64) return (uint64_t)scalar;
  if (dtype_is_float(dtype)) return encode_float(scalar_as_double(scalar), format_of(dtype));
  return (uint64_t)scalar & (((uint64_t)1 << dtype_bits(dtype)) - 1);
}

Scalar scalar_decode(uint64_t bits, DType dtype) {
  int unused = (64 - dtype_bits(dtype)) % 64;
  if (dtype == BOOL) return (bits & 0xFF) != 0;
  if (dtype_is_float(dtype) && unused)
    return scalar_of_double(decode_float(bits, format_of(dtype)));
  return dtype_is_signed(dtype) ? (Scalar)(bits << unused) >> unused
                                : (Scalar)(bits << unused >> unused);
}

Scalar scalar_load(const void *elements, DType dtype, int64_t index) {
  uint64_t bits = 0;
  memcpy(&bits, (const char *)elements + index * dtype_size(dtype), dtype_size(dtype));
  return scalar_decode(bits, dtype);
}

void scalar_store(void *elements, DType dtype, int64_t index, Scalar scalar) {
  uint64_t bits = scalar_encode(scalar, dtype);
  memcpy((char *)elements + index * dtype_size(dtype), &bits, dtype_size(dtype));
}

static Scalar truncate_float(double value, DType to) {
  if (isnan(value)) return 0;
  if (to == U64 && value >= 0x1p63) return value >= 0x1p64 ? -1 : (Scalar)(uint64_t)value;
  if (value >= 0x1p63) return INT64_MAX;
  return value <= -0x1p63 ? INT64_MIN : (Scalar)value;
}

Scalar scalar_cast(Scalar scalar, DType from, DType to) {
  double value = dtype_is_float(from) ? scalar_as_double(scalar)
                 : from == U64        ? (double)(uint64_t)scalar
                                      : (double)scalar;
  if (to == BOOL) return value != 0;
  if (dtype_is_float(to)) return scalar_decode(scalar_encode(scalar_of_double(value), to), to);
  return scalar_decode((uint64_t)(dtype_is_float(from) ? truncate_float(value, to) : scalar), to);
}

Scalar scalar_highest(DType dtype) {
  if (dtype_is_float(dtype)) return scalar_of_double(INFINITY);
  if (dtype_is_signed(dtype)) return INT64_MAX >> (64 - dtype_bits(dtype));
  return scalar_decode(UINT64_MAX, dtype);
}

Scalar scalar_lowest(DType dtype) {
  if (dtype_is_float(dtype)) return scalar_of_double(-INFINITY);
  return dtype_is_signed(dtype) ? ~scalar_highest(dtype) : 0;
}

int64_t scalar_order(Scalar scalar, DType dtype) {
  if (dtype == U64) return scalar ^ INT64_MIN;
  if (!dtype_is_float(dtype)) return scalar;
  if (isnan(scalar_as_double(scalar))) return INT64_MAX;
  return scalar < 0 ? INT64_MIN - scalar : scalar;
}
