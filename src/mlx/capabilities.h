// What each of MLX's devices lacks. The tape's player works round it.
#pragma once

#include "ir/graph.h"
#include "mlx/bridge.h"

typedef enum {
  FLOAT64_NATIVE,
  FLOAT64_ON_CPU_STREAM,  // the CPU sees the device's memory
  FLOAT64_NONE,           // the back end must compute it some other way
} Float64Support;

typedef struct MlxCapabilities {
  Float64Support float64;
  bool wide_scatter;    // of 8-byte elements
  bool half_products;   // fast ones, which accumulate in float32
  bool atomic_scatter;  // it combines floats in no fixed order
  bool fast_paths;      // see metal/lowering.h
  // Its allocator throws where it fails, so an evaluation may hold any amount of work.
  bool whole_segments;
  int kernel_arguments;  // of a compiled kernel
} MlxCapabilities;

const MlxCapabilities *mlx_capabilities(int device);

bool mlx_has_scatter(const MlxCapabilities *can, const Node *scatter);  // with repeatable results

// Whether MLX has an operation for a node that could also be decomposed.
bool mlx_keeps(const Node *node, int device);
// Whether a tape of `region`, with its bodies, can be played on the device.
bool mlx_can_play(Graph *g, const Region *region, int device);
