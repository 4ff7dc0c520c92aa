// The values of the storage types (float8, float4, int4 and int2), which the IR holds in carriers
// of one byte for each element.
#pragma once

#include "ir/build.h"

typedef enum { ROUND_UP, ROUND_DOWN, ROUND_NEAREST } PowerRounding;

typedef struct Encoding {
  bool saturate;           // for float8: too large a value gives the largest, not infinity or NaN
  PowerRounding rounding;  // for float8e8m0; the other types round to nearest, ties to even
} Encoding;

bool storage_is_float(DType dtype);  // float8 of any kind, or float4

// The values that the carrier `x` of `dtype` stands for: float32 for float8 and float4. For every
// other type, storage or not, that is `x` itself.
Node *storage_decode(Graph *g, Node *x, DType dtype);

// Numbers of any IR type as the carrier of `dtype`, as Cast gives them: int4 and int2 wrap. If
// `dtype` is no storage type, this is ir_cast.
Node *storage_encode(Graph *g, Node *x, DType dtype, Encoding encoding);

// The low bits of integers `x`, as the carrier of a storage type.
Node *storage_of_bits(Graph *g, Node *x, DType dtype);
