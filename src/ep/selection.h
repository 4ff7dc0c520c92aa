// Where a session runs, by its `device` option and what the machine has.
#pragma once

#include "ep/gpu.h"
#include "onnx/model.h"

typedef struct Selection {
  Gpu *gpu;        // or NULL for the CPU
  Status trouble;  // why no GPU is used, if one was wanted; the caller frees it
  bool has_gpu;    // usable or not. If so, `trouble` is worth a warning under `auto`
} Selection;

Selection select_device(const Options *options);

// Whether ONNX Runtime's CPU provider cannot run the graph, so that under `auto` we take it even
// without a GPU.
bool cpu_provider_lacks(const OnnxGraph *graph);
