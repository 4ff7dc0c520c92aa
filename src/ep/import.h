// Copies a graph out of ONNX Runtime, whose own description lasts only for the current call.
#pragma once

#include "ep/api.h"
#include "onnx/model.h"

// Without `fused` it copies a whole graph for partitioning, and leaves out the constants' data.
// With it, the model's inputs and outputs are those of that node, in its order.
// `out_nodes`, if not NULL, receives ONNX Runtime's nodes in the model's order. Raises on `arena`.
OnnxModel *import_model(Arena *arena, const OrtGraph *graph, const OrtNode *fused,
                        const OrtNode ***out_nodes);
