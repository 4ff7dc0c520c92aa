// Linear quantization, and exact products of quantized bytes. Scales and zero points broadcast
// against their values, and a zero point of NULL is 0.
#pragma once

#include "onnx/lowering.h"

// A sum of so many products of centered bytes is below 2^24, and so exact in float32.
enum { EXACT_FLOAT_RUN = 256 };

typedef struct Quantized {
  Node *values, *scale, *zero_point;
} Quantized;

// Floats `x`, already divided by their scale, as integer `dtype` (int4 and int2 as their carriers).
// It rounds half to even, adds the zero point and saturates. NaN gives the lowest value.
Node *round_and_saturate(Graph *g, Node *x, Node *zero_point, DType dtype);
// The same of x / scale, which is a true division in float32.
Node *quantize(Graph *g, Node *x, Node *scale, Node *zero_point, DType dtype);
Node *center(Graph *g, Node *x, Node *zero_point, DType dtype);  // x - zero point, in `dtype`
// (values - zero point) * scale, in float32.
Node *dequantize(Graph *g, Quantized q);
// As uint8 over the range of `x` and 0, with a scalar scale and zero point: DynamicQuantizeLinear.
Quantized quantize_dynamically(Graph *g, Node *x);

// (a - a_zero) times (b - b_zero) as numpy's matmul, of int8 or uint8, in exact int32. `a_zero`
// holds one value or one for each row, and `b_zero` one or one for each column.
Node *integer_product(Graph *g, Node *a, Node *a_zero, Node *b, Node *b_zero);
// The product that `a` and `b` stand for, in float32.
Node *quantized_product(Graph *g, Quantized a, Quantized b);

// A scale or zero point that must have one element, as a scalar. NULL stays NULL, here and below.
Node *per_tensor(Graph *g, Node *parameter);
// One that has one element, or is a vector along `axis` of `x`.
Node *per_axis(Graph *g, Node *parameter, const Node *x, int64_t axis);
// One with an element for each `block` elements along `axis` of `shape`, repeated to that shape.
Node *per_block(Graph *g, Node *parameter, Shape shape, int64_t axis, int64_t block);

// Three inputs from `first` on: values, and their scale and optional zero point per tensor.
Quantized quantized_input(Lowering *l, int first);

// The permutation of a WeightLayout that stores a matrix as [out, in], given `transB` if any.
bool store_outputs_first(const OnnxNode *node, int rank, int64_t *out_perm);
