// Element types, numbered as in ONNX, and single elements of them.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Tensors in the IR have at most this rank. Models get less, as lowerings add axes.
enum { MAX_RANK = 12, MAX_MODEL_RANK = 10 };

typedef enum {
  DTYPE_NONE = 0,
  F32 = 1,
  U8 = 2,
  I8 = 3,
  U16 = 4,
  I16 = 5,
  I32 = 6,
  I64 = 7,
  STRING = 8,
  BOOL = 9,
  F16 = 10,
  F64 = 11,
  U32 = 12,
  U64 = 13,
  C64 = 14,
  C128 = 15,
  BF16 = 16,
  // Storage types. The IR holds each element as the byte that `dtype_carrier` names.
  F8E4M3FN = 17,
  F8E4M3FNUZ = 18,
  F8E5M2 = 19,
  F8E5M2FNUZ = 20,
  U4 = 21,
  I4 = 22,
  F4E2M1 = 23,
  F8E8M0 = 24,
  U2 = 25,
  I2 = 26,
  DTYPE_COUNT
} DType;

// These accept any number, also one that is no element type.
const char *dtype_name(DType dtype);
int dtype_bits(DType dtype);
DType dtype_carrier(DType dtype);     // the type itself if the IR has it; DTYPE_NONE if we lack it
bool dtype_is_float(DType dtype);     // F16, BF16, F32, F64
bool dtype_is_signed(DType dtype);    // I8 to I64
bool dtype_is_unsigned(DType dtype);  // U8 to U64

static inline bool dtype_is_integer(DType t) { return dtype_is_signed(t) || dtype_is_unsigned(t); }
static inline bool dtype_is_half(DType t) { return t == F16 || t == BF16; }
static inline bool dtype_is_storage(DType t) { return dtype_carrier(t) && dtype_carrier(t) != t; }
static inline int dtype_size(DType t) { return (dtype_bits(t) + 7) / 8; }
// The type in which sums and statistics of `t` are kept.
static inline DType dtype_accumulator(DType t) { return dtype_is_half(t) ? F32 : t; }
static inline size_t dtype_bytes(DType t, int64_t count) {
  return ((size_t)count * dtype_bits(t) + 7) / 8;
}

// One element of an IR type: an integer as itself (a uint64 by its bits), a float as the bits of
// the double with its value.
typedef int64_t Scalar;

Scalar scalar_of_double(double value);
double scalar_as_double(Scalar scalar);
Scalar scalar_cast(Scalar scalar, DType from, DType to);  // out of range, it is unspecified
uint64_t scalar_encode(Scalar scalar, DType dtype);       // the bits that memory holds
Scalar scalar_decode(uint64_t bits, DType dtype);
Scalar scalar_load(const void *elements, DType dtype, int64_t index);
void scalar_store(void *elements, DType dtype, int64_t index, Scalar scalar);
Scalar scalar_lowest(DType dtype);  // an infinity for floats
Scalar scalar_highest(DType dtype);
// An integer that sorts as the element does. Both zeros are one value, and so are all NaNs, last.
int64_t scalar_order(Scalar scalar, DType dtype);
