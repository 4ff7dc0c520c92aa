// A compiled partition, as ONNX Runtime calls it.
#pragma once

#include "ep/runs.h"
#include "runtime/backend.h"

MUST_USE Status compute_create(const OrtGraph *graph, const OrtNode *fused, Backend *backend,
                               Runs *runs, OrtNodeComputeInfo **out_info);
void compute_destroy(OrtNodeComputeInfo *info);  // accepts NULL
