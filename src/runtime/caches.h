// The key and value caches that a plan appends to, where the caller keeps them in host memory.
//
// The device never sees such a cache. It works on a *window*: device memory that holds the rows in
// use, and room to grow. Before a run the window gets the rows that it lacks, and afterwards the
// new rows alone go to the caller. With `kv_cache=mirror` a window keeps its rows between runs.
//
// The host also works out the lengths, and gives attention the window's size for their total. So a
// step of decoding is the same work as the step before it, which a GPU replays.
#pragma once

#include "ir/graph.h"
#include "onnx/model.h"

typedef struct Cache {
  int tensor;         // the past, among the plan's tensors
  int window;         // among the plan's supplied arguments
  Node *updated;      // the window with its new rows
  Node *added;        // those rows alone: [rows, width]
  Node *present;      // the whole new cache
  int result;         // the plan's result that is `present`, or -1 if the device must compute it
  int carrier, part;  // the plan's result that holds `added`, and its place among others there
} Cache;

// Caches of one shape that get their new rows in the same places. Each is
// [entries, lanes, capacity, width]: a batch and its heads, or blocks with a single lane.
typedef struct CacheGroup {
  const OnnxNode *node;  // the first that uses it
  DType dtype;
  Sym *entries, *lanes, *capacity, *width, *tokens;
  Sym *window_rows;
  // GroupQueryAttention has these two; `window_rows` is then a variable that follows from `total`.
  Sym *total;
  Node *last_positions;
  Node *bounds, *past_lengths, *block_table;  // PagedAttention has these
  // Supplied arguments: `last_positions` as the host has computed them, and the places of the new
  // rows in a window.
  int positions, places;
  VEC(Cache) caches;  // none if they slide, or the device can work on the caller's memory
} CacheGroup;

// Powers of two, so that a growing context changes the work only a few times.
static inline int64_t cache_window_rows(int64_t total, int64_t capacity) {
  int64_t rows = 1024;
  while (rows < min64(total, capacity)) rows *= 2;
  return min64(rows, capacity);
}
