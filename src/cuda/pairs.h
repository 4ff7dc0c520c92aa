// Float32 weights as pairs of float16, whose products take half the time of TF32's and are as
// exact. kernels/pairs.cuh has the layout. They stay float32 constants in the IR, with a `unit`.
#pragma once

#include "cuda/kernel.h"
#include "runtime/backend.h"

// A back end's `recode_weights`.
double pair_weights(WeightMatrix matrix);

// The unit of a product's weights, or 0 if they are plain.
double pair_unit(Graph *g, const Node *product);

// Gives plain weights to all but the kernels that take pairs.
void decode_pairs(Graph *g, const Target *target, Region *region);
