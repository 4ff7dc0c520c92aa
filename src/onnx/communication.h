// The nodes of a model that talk to other ranks, and what they need of a group.
//
// ONNX Runtime orders independent nodes as it likes, and differently for graphs that differ. Ranks
// pair their calls by order alone, so these nodes are put back in the order of the model's file.
#pragma once

#include "onnx/model.h"

#define DISTRIBUTED "mlx.distributed"

typedef enum {
  ALL_SUM,
  ALL_MAX,
  ALL_MIN,
  ALL_GATHER,
  SUM_SCATTER,
  ALL_TO_ALL,
  SEND,
  RECEIVE,
} Operation;

typedef struct Exchange {
  Operation operation;
  DType dtype;
  size_t count;  // of each rank's operand, or of what is received
  int64_t peer;
  const void *in;
  void *out;
  int64_t tag;  // tells apart calls that look alike
} Exchange;

typedef struct Standing {
  int rank, size;
  bool takes_device_memory;  // as well as the host's
} Standing;

// `ranks` is the number that the model is made for, or 0.
typedef struct Communicator {
  Status (*join)(int64_t ranks, Standing *out_standing);
  Status (*exchange)(int64_t ranks, const Exchange *e);
} Communicator;

bool node_is_collective(const OnnxNode *node);
bool node_communicates(const OnnxNode *node);  // it is a collective, or has one in its bodies

// Reorders the graph's nodes, and returns their former indices. `places` are those in the file.
const int *order_communication(Arena *arena, OnnxGraph *graph, const size_t *places);
