// Builds a CUDA graph node by node. Capturing a stream would do less work, but while it lasts, a
// wait for the whole device fails on any other thread of the process.
#pragma once

#include "cuda/schedule.h"

// The last node on each track that something must follow.
typedef struct Frontier {
  CUgraphNode nodes[MOST_TRACKS];
  int numbers[MOST_TRACKS];  // of the nodes, in the order of their making from 1; 0 for none
} Frontier;

typedef struct Recorder {
  CUgraph graph;
  int count;
  int track;        // of the next node
  Frontier before;  // the next node; each new node takes its place
} Recorder;

void frontier_join(Frontier *a, const Frontier *b);
MUST_USE Status record_kernel(Recorder *recorder, CUfunction function, const CUlaunchConfig *config,
                              void *parameter, bool starts_early);
