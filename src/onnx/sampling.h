// Reading a tensor between its elements: what Resize, GridSample, DeformConv and RoiAlign share.
// Coordinates are floats that count elements. They may be anything, NaN included: every index that
// comes of them is in range.
#pragma once

#include "ir/fused.h"

typedef enum { SAMPLE_NEAREST, SAMPLE_LINEAR, SAMPLE_CUBIC } Interpolation;
typedef enum { OUTSIDE_ZERO, OUTSIDE_EDGE, OUTSIDE_MIRROR, OUTSIDE_MIRROR_CENTERS } Outside;

typedef struct Filter {
  Interpolation interpolation;  // SAMPLE_NEAREST rounds half to even
  Outside outside;     // mirrors stand at the rim of the outer elements, or at their centres
  double cubic_slope;  // the coefficient `a` of Keys's cubic
} Filter;

// The elements along one axis that make up a sample at each coordinate.
typedef struct Taps {
  int count;
  Sym *size;
  Node *index[4];   // int64
  Node *weight[4];  // in the type of the coordinates
  Node *inside[4];  // whether the element counts; NULL if it always does
} Taps;

Taps filter_taps(Graph *g, const Filter *filter, Node *coordinates, Sym *size);
// The weight of a linear or cubic filter at a distance, of either sign.
Node *filter_weight(Graph *g, const Filter *filter, Node *distance);

// Samples maps of `axes` axes, whose elements are the rows of `table` [maps * sizes.., channels].
// `map` says which, and broadcasts with the taps; these have a last axis of 1, which becomes the
// channels. `combine` joins the weighted elements, in the type of the weights; a lone element stays
// as it is.
Node *sample_maps(Graph *g, Op combine, Node *table, Node *map, const Taps *taps, int axes);

Node *clamp_between(Graph *g, Node *x, Node *lowest, Node *highest);  // NaN gives `lowest`
Node *whole_number(Graph *g, Node *x);  // floor, as an int64 within 2^40
Node *clamp_index(Graph *g, Node *index, Sym *size);
Node *index_is_inside(Graph *g, Node *index, Sym *size);

// The type in which elements of `dtype` are interpolated, and the way back, which saturates.
DType sampling_type(DType dtype);
Node *from_sampling_type(Graph *g, Node *x, DType dtype);
