// The values that a caller gives with AddInitializer take the place of the model's own, but ONNX
// Runtime shows a plugin only the latter. This finds the nodes that would miss them.
#pragma once

#include "ep/api.h"
#include "onnx/model.h"

// For each node of the main graph, such a constant that it or one of its bodies reads, or NULL.
// Raises on `arena`.
const OnnxValue **find_added_initializers(Arena *arena, const OrtSessionOptions *session,
                                          const OnnxModel *model);
