// A program's weights. Each is held once, on the device, in the layout that its users want.
#pragma once

#include "onnx/model.h"
#include "runtime/backend.h"

typedef struct Weight Weight;

typedef struct Weights {
  Weight **by_value;  // NULL for a value that is no constant
  VEC(Constant *) stored;
} Weights;

// Copies the model's constants. Raises on `arena`; `weights_deinit` accepts what is then left.
void weights_init(Weights *weights, Arena *arena, const OnnxModel *model, Backend *backend);
void weights_deinit(Weights *weights, Backend *backend);

// The constant as the model has it: a view of what is stored.
Node *weight_node(Graph *g, const Weights *weights, const OnnxValue *value);
