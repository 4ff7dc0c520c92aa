// The nodes of a model that talk to other ranks.
//
// ONNX Runtime orders independent nodes as it likes, and differently for graphs that differ. Ranks
// pair their calls by order alone, so these nodes are put back in the order of the model's file.
#pragma once

#include "onnx/model.h"

#define DISTRIBUTED "mlx.distributed"

// Whether the node, or one in its bodies, is such an operator.
bool node_communicates(const OnnxNode *node);

// Reorders the graph's nodes, and returns their former indices. `places` are those in the file.
const int *order_communication(Arena *arena, OnnxGraph *graph, const size_t *places);

// Fails if the graph is for another number of ranks than were started.
MUST_USE Status check_ranks(const OnnxGraph *graph);
