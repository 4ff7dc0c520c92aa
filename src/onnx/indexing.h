// Index arithmetic that several operator families share.
#pragma once

#include "ir/indices.h"
#include "onnx/lowering.h"

// For each of `indices`, the flat position in a tensor of `shape` of the element that has the
// index's own coordinates, but its value on `axis`. The values are int64 and in range.
Node *positions_along(Graph *g, const Shape *shape, Node *indices, int axis);
// The elements of `x` at those positions, as numpy's take_along_axis.
Node *take_along(Graph *g, Node *x, Node *indices, int axis);
// The flat positions of the true elements of `mask`, in order. It reads their count on the host.
Node *true_positions(Lowering *l, Node *mask);
// One length from 0 to `steps` for each entry of a batch, as int64.
Node *checked_lengths(Graph *g, Node *lengths, Sym *batch, Sym *steps);

// Element `index` of `axis`, without that axis.
Node *element_of(Graph *g, Node *x, int64_t axis, Sym *index);
// An operand that holds one element, as a scalar.
Node *scalar_input(Lowering *l, int index);
// Sizes that older versions take as an attribute and newer ones as an input. They stay symbolic.
Syms sizes_operand(Lowering *l, Ints attribute, int input_index);
// Cuts `x` along `axis` into parts of these sizes, which must add up to it.
Node **split_parts(Graph *g, Node *x, int64_t axis, Syms sizes);
