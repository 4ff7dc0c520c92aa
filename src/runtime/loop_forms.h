// Loop, Scan and SequenceMap as forms of one loop, which trace_loop.c drives. A form says how the
// operands of its node and of its body map to what is carried from trip to trip, and to the rows
// that are stacked. In `values` the carried ones come first, as they do among the node's outputs.
#pragma once

#include "onnx/loops.h"
#include "runtime/tracer.h"

typedef struct LoopForm {
  // Sets the carried values, and gives the most trips. It may read values on the host.
  Sym *(*start)(Tracer *t, const Instruction *loop, Value *values);
  // Sets the inputs of the body. `index` is an int64 scalar.
  void (*begin_trip)(Tracer *t, const Instruction *loop, Node *index, const Value *values);
  // Replaces the carried values, sets the rows, and gives the condition for going on.
  Node *(*end_trip)(Tracer *t, const Instruction *loop, Node *index, Value *values);
  // Output `number` of the stacked ones, from its rows on a leading axis.
  Node *(*arrange)(Tracer *t, const Instruction *loop, int number, Node *rows);
} LoopForm;

const LoopForm *loop_form(const Instruction *loop);

static inline int carried_count(const Instruction *loop) {
  return loop_carried_count(loop->node, (LoopFormId)loop->op->variant);
}

Node *tensor_in(Tracer *t, Value value);  // raises if it is anything else
Node *traced_tensor(Tracer *t, const OnnxValue *value);
