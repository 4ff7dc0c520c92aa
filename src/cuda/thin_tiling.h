// How a thin layer's weight is shared among blocks and warps, and passes through shared memory.
// kernels/thin_weights.cuh explains the terms.
#pragma once

#include "cuda/driver.h"

enum { THIN_TILE_ROWS = 16, THIN_CHUNK_BYTES = 16 };

typedef struct ThinShape {
  int64_t n, row_bytes, block, blocks;
  int bits, scale_bits, zero_bits;
  int rows, columns;  // of the input: at most, and as tensor cores take them
  bool is_gated;
} ThinShape;

typedef struct ThinStrip {
  int pieces, aligned;
} ThinStrip;

typedef struct ThinTiling {
  bool is_single;  // for kernels/thin_row.cu
  bool is_leader;  // see thin_tiling
  int64_t grid, block;
  int warps, tiles, split, span, step_chunks, step_fields, steps;
  ThinStrip scales, zeros;
  int stages, stage_bytes, ring_bytes, slab_steps, input_stride, shared_bytes;
  int resident;   // blocks whose registers are to fit one multiprocessor
  int next_item;  // at which a warp lets the next kernel start; -1 for at once
} ThinTiling;

// A layer that starts early gets whatever room is free, and with two of its blocks on one
// multiprocessor takes twice as long. So a leader takes just over half of the shared memory, which
// leaves one place on each multiprocessor to the layer that follows it.
ThinTiling thin_tiling(const Gpu *gpu, const ThinShape *shape, bool follows_leader);

static inline int64_t common_divisor(int64_t a, int64_t b) {
  return b ? common_divisor(b, a % b) : a;
}
