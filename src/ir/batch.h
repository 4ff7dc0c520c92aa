// Which nodes of a region treat each entry of a batch alone, and so may run on parts of the batch.
#pragma once

#include "ir/by_node.h"

// How a node's elements lie: without the batch, entry after entry, or with the entries interleaved.
typedef enum { BATCH_ABSENT, BATCH_OUTERMOST, BATCH_INSIDE } BatchLayout;

// The batch is the first axis of all results, and of the arguments that have it.
typedef struct Batch {
  Sym *size;
  const bool *is_size;  // by variable: those that hold the size, and change for a part
  BY_NODE(BatchLayout) layouts;
  // An entry of its result depends on other entries of its operands, or on the size.
  NodeSet mixes;
} Batch;

// NULL if there is none.
const Batch *region_batch(Graph *g, const Region *region);
