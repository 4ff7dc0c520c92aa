// Sequences of tensors while they are traced. Lowerings and loops reach them only through these.
#pragma once

#include "onnx/lowering.h"

Value sequence_input(Lowering *l, int index);  // raises if it is anything else
Sym *sequence_length(Graph *g, Value sequence);
Node *sequence_at(Graph *g, Value sequence, Sym *position);  // known to be in range
Value sequence_append(Graph *g, Value sequence, Node *tensor);
// The same sequence with all of its tensors in `items`. It ties the plan to the length.
Value sequence_open(Graph *g, Value sequence);
