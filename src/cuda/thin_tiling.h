// How a thin layer's weight is shared among blocks and warps, and passes through shared memory.
// kernels/thin_weights.cuh and thin_ring.cuh explain the terms.
#pragma once

#include "cuda/driver.h"

enum { THIN_TILE_ROWS = 16, THIN_CHUNK_BYTES = 16 };

typedef struct ThinShape {
  int64_t n, depth, row_bytes, block, blocks;
  int bits, scale_bits, zero_bits;
  int rows, planes;  // of the input: at most; and the half-precision numbers of an element
  bool is_gated, is_normed;
} ThinShape;

typedef struct ThinStrip {
  int pitch, aligned;
} ThinStrip;

typedef struct ThinTiling {
  bool is_single;  // for kernels/thin_row.cu
  bool is_leader;  // see thin_tiling
  bool has_copy_engine;
  int64_t grid, block;
  int tiles, groups, split, span, step_chunks, step_fields, rounds, turns;
  int pitch;  // of the weight's rows in shared memory
  ThinStrip scales, zeros;
  int stages, fetchers, first_in_flight, in_flight, shared_bytes, registers;
  int next_piece;  // whose fetchers let the next kernel start; without any, it starts at once
} ThinTiling;

// A layer that starts early gets whatever room is free, and with two of its blocks on one
// multiprocessor takes twice as long. So a leader takes just over half of the shared memory, which
// leaves one place on each multiprocessor to the layer that follows it.
ThinTiling thin_tiling(const Gpu *gpu, const ThinShape *shape, bool follows_leader);

static inline int64_t common_divisor(int64_t a, int64_t b) {
  return b ? common_divisor(b, a % b) : a;
}
