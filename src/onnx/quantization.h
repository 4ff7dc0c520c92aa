// The scales and zero points of ONNX's operators, as ir/quantized.h takes them.
#pragma once

#include "ir/quantized.h"
#include "onnx/lowering.h"

// One that has one element, or is a vector along `axis` of `x`. NULL stays NULL, here and below.
Node *per_axis(Graph *g, Node *parameter, const Node *x, int64_t axis);
// One with an element for each `block` elements along `axis` of `shape`, repeated to that shape.
Node *per_block(Graph *g, Node *parameter, Shape shape, int64_t axis, int64_t block);

// Three inputs from `first` on: values, and their scale and optional zero point per tensor.
Quantized quantized_input(Lowering *l, int first);
