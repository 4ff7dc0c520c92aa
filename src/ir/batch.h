// Whether a region treats each entry of a batch alone, so that it may run on parts of the batch.
#pragma once

#include "ir/graph.h"

// How a node's elements lie: without the batch, entry after entry, or with the entries interleaved.
typedef enum { BATCH_ABSENT, BATCH_OUTERMOST, BATCH_INSIDE } BatchLayout;

// The batch is the first axis of all results, and of the arguments that have it.
typedef struct Batch {
  Sym *size;
  const bool *is_size;         // by variable: those that hold the size, and change for a part
  const BatchLayout *layouts;  // by node id
} Batch;

// NULL if there is none, or if one entry's results could depend on another entry or on the size.
const Batch *region_batch(Graph *g, const Region *region);
