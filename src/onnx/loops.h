// What the claims of the operators that loop share with the tracer, which follows their bodies.
#pragma once

#include "onnx/lowering.h"

// The variant of each row that IS_LOOP.
typedef enum {
  FORM_LOOP,
  FORM_SCAN,
  FORM_BATCHED_SCAN,  // Scan before version 9
  FORM_SEQUENCE_MAP,
} LoopFormId;

// How many values go from trip to trip. The node's other outputs are stacked from a row of each.
int loop_carried_count(const OnnxNode *node, LoopFormId form);
