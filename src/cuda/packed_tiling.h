// How kernels/packed_hopper.cu divides its work, by an estimate of the time.
#pragma once

#include "base/arena.h"
#include "cuda/driver.h"

typedef struct PackedLayer {
  int64_t columns, depth, block;
  int bits, zero_bits;  // 16 bits are weights that are not packed
  int parts;            // 2 for gates and what they multiply
  int experts;          // or 0
  bool is_sorted;       // else each row of an expert has a tile of its own
} PackedLayer;

enum { PACKED_TILE_WEIGHTS = 128 };  // rows of weights in a tile

typedef struct PackedTiling {
  int rows;       // of the input
  int blocks;     // in a cluster, which split the depth
  int resident;   // blocks on a multiprocessor
  int sharers;    // or neighbours in a cluster, which share their input
  int run_depth;  // how much is decoded at a time
  int stage_depth, stages, stage_bytes, head_bytes, shared_bytes, threads;
} PackedTiling;

typedef VEC(PackedTiling) PackedTilings;

// The few that are worth compiling; or if the `rows` are known, and not 0, the best.
PackedTilings packed_tilings(Arena *arena, const Gpu *gpu, const PackedLayer *layer, int64_t rows);
// In microseconds.
double packed_estimate(const PackedTiling *t, const Gpu *gpu, const PackedLayer *layer,
                       int64_t rows);
int64_t packed_clusters(const PackedTiling *t, const Gpu *gpu, const PackedLayer *layer,
                        int64_t rows);
