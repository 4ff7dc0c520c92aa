#include "onnx/sequences.h"

Value sequence_input(Lowering *l, int index) {
  Value value = input_value(l, index);
  if (value.kind != VALUE_SEQUENCE) ir_fail(l->g, "input %d is no sequence", index);
  return value;
}

Sym *sequence_length(Graph *g, Value sequence) { return sym_int(g, sequence.count); }

Node *sequence_at(Graph *g, Value sequence, Sym *position) {
  return sequence.items[guard_value(g, position)];
}

Value sequence_append(Graph *g, Value sequence, Node *tensor) {
  Node **items = NEW(g->arena, Node *, sequence.count + 1);
  for (int i = 0; i < sequence.count; i++) items[i] = sequence.items[i];
  items[sequence.count++] = tensor;
  sequence.items = items;
  return sequence;
}

Value sequence_open(Graph *g, Value sequence) {
  (void)g;
  return sequence;
}
