// The nodes that adapt.c makes for kernels here. Each is an OP_NATIVE, known by its name's address.
#pragma once

#include "ir/graph.h"

// (x): as many of the first places of its stable sort along axis settings[0] as the shape says.
// With settings[1] they are the last, from the end.
extern const char NATIVE_SORT[];

// (x): with axis settings[0] moved to the end, in memory.
extern const char NATIVE_TURN[];

// (x..), of one type and shape: each as a result of its own.
extern const char NATIVE_COPIES[];

// The shape of `x` as [outer, length, inner], where `axis` is in the middle.
static inline Shape lines_along(Graph *g, const Node *x, int axis) {
  return SHAPE(shape_product(g, &x->shape, 0, axis), x->shape.dim[axis],
               shape_product(g, &x->shape, axis + 1, ir_rank(x)));
}
