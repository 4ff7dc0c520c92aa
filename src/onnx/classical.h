// What the operators of ai.onnx.ml share. They hold their weights in attributes.
#pragma once

#include "onnx/lowering.h"

#define ONNX_ML "ai.onnx.ml"

typedef struct Floats {
  int count;
  const float *items;
} Floats;

Floats attr_floats(Lowering *l, const char *name);  // empty if it is absent

Node *floats_node(Graph *g, Floats floats);  // vectors
Node *ints_node(Graph *g, Ints ints);

// An input as float32 [samples, features]. A vector is one sample.
Node *samples_input(Lowering *l, int index);
