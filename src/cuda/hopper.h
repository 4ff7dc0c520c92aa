// What the host's side of the kernels for tensor cores shares.
#pragma once

#include "cuda/driver.h"

// A matrix as the copy engine reads it, in boxes that are swizzled over their whole width.
typedef struct Boxes {
  CUtensorMapDataType type;
  int element_bytes;
  int64_t rows, row_bytes, pitch;  // the last in bytes, from one row to the next
  int box_rows, box_bytes;
  CUtensorMapL2promotion promotion;
  // Not 0 for `copy_reordered_box`: of each 4 * lanes rows, row lanes * q + 2 j + e arrives in
  // place 8 j + 2 q + e.
  int lanes;
} Boxes;

MUST_USE Status encode_boxes(CUtensorMap *out_map, uint64_t address, Boxes boxes);

enum { RESERVED_BYTES = 1024 };  // of shared memory, by the driver for each block
enum { MOST_CLUSTER_BLOCKS = 8 };

// The shared memory of each of `blocks` blocks that share a multiprocessor.
int shared_room(const Gpu *gpu, int blocks);
// How many clusters run at once, if each of their `blocks` blocks has a multiprocessor to itself. A
// cluster lies within one group of 16 or 18 multiprocessors, which leaves some out.
int cluster_room(const Gpu *gpu, int blocks);
