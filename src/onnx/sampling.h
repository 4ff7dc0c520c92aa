// Reading a tensor between its elements: what Resize, GridSample, DeformConv and RoiAlign share.
// Coordinates are floats that count elements.
#pragma once

#include "ir/fused.h"
#include "ir/indices.h"

typedef enum { SAMPLE_NEAREST, SAMPLE_LINEAR, SAMPLE_CUBIC } Interpolation;
typedef enum { OUTSIDE_ZERO, OUTSIDE_EDGE, OUTSIDE_MIRROR, OUTSIDE_MIRROR_CENTERS } Outside;

typedef struct Filter {
  Interpolation interpolation;  // SAMPLE_NEAREST rounds half to even
  Outside outside;     // mirrors stand at the rim of the outer elements, or at their centres
  double cubic_slope;  // the coefficient `a` of Keys's cubic
} Filter;

// Points in maps. Their coordinates are finite, as `clamp_finite` makes them, and broadcast.
typedef struct Points {
  int axes;
  Sym *size[MAX_RANK];  // of the maps
  Node *place[MAX_RANK];
  Node *map;  // int64: which map each point is in
} Points;

// The elements that make up the sample at each point, along a new first axis. They are stacked
// because a GPU spends a kernel on each such tensor.
typedef struct Taps {
  int count;
  Node *index;  // int64, over all maps; always in range
  Node *weight;
  Node *inside;  // with OUTSIDE_ZERO, whether the element counts
} Taps;

Taps filter_taps(Graph *g, const Filter *filter, const Points *points);
Node *tap_of(Graph *g, Node *taps, int number);  // of one of those tensors
// The weight of a linear or cubic filter at a distance, of either sign.
Node *filter_weight(Graph *g, const Filter *filter, Node *distance);

// Samples maps whose elements are the rows of `table` [maps * sizes.., channels]. The points have a
// last axis of 1, which becomes the channels. `combine` joins the weighted elements, in the type of
// the coordinates; the nearest element keeps its own.
Node *sample_maps(Graph *g, Op combine, Node *table, const Filter *filter, const Points *points);

Node *clamp_finite(Graph *g, Node *x);                                // to within 2^40
Node *clamp_between(Graph *g, Node *x, Node *lowest, Node *highest);  // NaN gives `lowest`
Node *whole_number(Graph *g, Node *x);  // the floor of any float, clamped, as int64

// The type in which elements of `dtype` are interpolated, and the way back, which saturates.
DType sampling_type(DType dtype);
Node *from_sampling_type(Graph *g, Node *x, DType dtype);
