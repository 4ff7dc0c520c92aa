// How Hopper's kernels divide a linear layer, chosen by a model of their time.
#pragma once

#include "base/arena.h"
#include "cuda/driver.h"

enum { MOST_LINEAR_LANES = 8 };

typedef struct Layer {
  int64_t columns, depth;
  int element_bytes;
  bool is_exact, is_paired;
  bool folds;  // a norm, which takes room
  int least_rows;
} Layer;

// kernels/linear_ring.cuh gives the meaning.
typedef struct Tiling {
  int rows, columns;
  bool is_swapped, is_streamed;
  int groups, blocks, stages, resident;
  int lanes;  // the most columns that a thread finishes together
  int threads, head_bytes, shared_bytes;
} Tiling;

typedef struct TilingRange {
  int64_t most_rows;
  Tiling tiling;
} TilingRange;

typedef VEC(TilingRange) TilingRanges;

// Rising ranges of rows, of which the last has no end. They share a few tilings, as each one is a
// kernel to compile.
TilingRanges choose_tilings(Arena *arena, const Gpu *gpu, const Layer *layer);

// The shared memory that one launch asks for, and a bound on it.
int tiling_shared_bytes(const Tiling *tiling, const Gpu *gpu, const Layer *layer, int64_t rows);
int most_shared_bytes(const Tiling *tiling, const Gpu *gpu);
