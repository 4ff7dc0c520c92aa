// Answers ONNX Runtime's offer of a graph with the groups of nodes that we take.
#pragma once

#include "base/options.h"
#include "base/timeline.h"
#include "ep/api.h"
#include "ep/gpu.h"

typedef struct Claimant {
  const Options *options;
  Logger logger;
  const Gpu *gpu;      // or NULL
  bool defers_to_cpu;  // it takes only what ONNX Runtime's CPU provider cannot run
  bool has_device_tensors;
  Timeline *timeline;
  const OrtSessionOptions *session;
} Claimant;

MUST_USE Status claim_graph(const Claimant *claimant, const OrtGraph *graph,
                            OrtEpGraphSupportInfo *support);
