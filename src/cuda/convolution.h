// What the kernels of convolutions share. The weight's shape is compiled in, and the input's is an
// argument.
#pragma once

#include "cuda/kernel.h"

// A convolution with three spatial axes; those that the node lacks come first, and are 1 long.
typedef struct Geometry {
  int64_t groups, inputs, outputs;  // the channels of one group
  int64_t taps[MAX_CONV_AXES], stride[MAX_CONV_AXES], dilation[MAX_CONV_AXES];
  Sym *in[MAX_CONV_AXES], *out[MAX_CONV_AXES], *before[MAX_CONV_AXES];
  Sym *lines, *rows;  // of the result: its lines along the last axis, and its positions
  int64_t depth;      // the weights of one filter
} Geometry;

Geometry geometry_of(Graph *g, const Node *node);
// Defines the types, the geometry, WEIGHT, and a writer of `lanes` channels at a time.
void define_convolution(Kernel *k, const Geometry *c, int lanes);

// ---- ops/broad_conv.c

// 1 in the runs in which that kernel serves the node, and otherwise 0.
Sym *suits_broad_conv(const Target *target, Graph *g, const Node *node);
// It comes first among the step's variants, after `define_convolution`.
void add_broad_variant(Kernel *k, const Geometry *c, Sym *condition);
