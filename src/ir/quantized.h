// Linear quantization to bytes, and exact products and convolutions of bytes. A zero point has the
// type of its values, and NULL stands for 0.
#pragma once

#include "ir/fused.h"

// A sum of so many products of bytes, centered or not, is below 2^24, and so exact in float32.
enum { EXACT_FLOAT_RUN = 256 };

// Stands for (values - zero point) * scale. The last two broadcast against the values.
typedef struct Quantized {
  Node *values, *scale, *zero_point;
} Quantized;

static inline bool dtype_is_byte(DType dtype) { return dtype == U8 || dtype == I8; }

// Floats `x`, already divided by their scale, as integer `dtype` (int4 and int2 as their carriers).
// It rounds half to even, adds the zero point and saturates. NaN gives the lowest value.
Node *round_and_saturate(Graph *g, Node *x, Node *zero_point, DType dtype);
// The same of x / scale, which is a true division in float32. It is an OP_QUANTIZE, on floats
// (x, scale, zero point), if the result is bytes and the scale a constant from 2^-100 to 2^100.
Node *quantize(Graph *g, Node *x, Node *scale, Node *zero_point, DType dtype);
// As uint8 over the range of `x` and 0, with a scalar scale and zero point: DynamicQuantizeLinear.
Quantized quantize_dynamically(Graph *g, Node *x);
// Whether `node` is the OP_QUANTIZE of that. Only its scale may be any positive number.
bool quantizes_dynamically(const Node *node);

bool is_all_zeros(const Node *x);  // as far as the host knows; NULL is
// A scale or zero point that must have one element, as a scalar. NULL stays NULL.
Node *per_tensor(Graph *g, Node *parameter);

Node *center(Graph *g, Node *x, Node *zero_point, DType dtype);  // x - zero point, in `dtype`
Node *dequantize(Graph *g, Quantized q);                         // in float32
// Whether float32 `node` dequantizes bytes, with a zero point that is of their type.
bool match_dequantized(Graph *g, Node *node, Quantized *out_parts);
bool match_centered(Graph *g, Node *node, Quantized *out_parts);  // the same without a scale

// (a - a_zero) times (b - b_zero) as numpy's matmul, of bytes, in exact int32. `a_zero` holds one
// value or one for each row, and `b_zero` one or one for each column.
Node *integer_product(Graph *g, Node *a, Node *a_zero, Node *b, Node *b_zero);
// The product that `a` and `b` stand for, in float32.
Node *quantized_product(Graph *g, Quantized a, Quantized b);

// What OP_CONV `like` would make of bytes `x` and `weight`, with `filler` in the padding, as exact
// int32. The node's operands are (x, weight, filler), and may go on with each filter's zero point.
Node *ir_integer_conv(Graph *g, const Node *like, Node *x, Node *weight, Node *filler);
// The same of x - x_zero and weight - weight_zero, which holds one value or one for each filter.
Node *integer_convolution(Graph *g, const Node *like, Node *x, Node *x_zero, Node *weight,
                          Node *weight_zero);

Node *decompose_quantize(Graph *g, Node *node);
Node *decompose_reach(Graph *g, Node *node);
Node *decompose_integer_conv(Graph *g, Node *node);
