#include "onnx/sequences.h"

Value sequence_input(Lowering *l, int index) {
  Value value = input_value(l, index);
  if (value.kind != VALUE_SEQUENCE) ir_fail(l->g, "input %d is no sequence", index);
  return value;
}

static Sym *held_length(Graph *g, Value sequence) {
  return sequence.held ? sequence.held->length : sym_int(g, 0);
}

Sym *sequence_length(Graph *g, Value sequence) {
  return sym_plus(g, held_length(g, sequence), sequence.count);
}

Node *sequence_at(Graph *g, Value sequence, Sym *position) {
  const HeldSequence *held = sequence.held;
  if (held && guard_less(g, position, held->length))
    return held->enter(held->context, held->slot, position);
  return sequence.items[guard_value(g, sym_sub(g, position, held_length(g, sequence)))];
}

Value sequence_append(Graph *g, Value sequence, Node *tensor) {
  if (!sequence.store || sequence.store->count > sequence.count) {
    sequence.store = NEW(g->arena, NodeList, 1);
    for (int i = 0; i < sequence.count; i++) VEC_PUSH(g->arena, *sequence.store, sequence.items[i]);
  }
  VEC_PUSH(g->arena, *sequence.store, tensor);
  sequence.items = sequence.store->items;
  sequence.count++;
  return sequence;
}

Value sequence_open(Graph *g, Value sequence) {
  int count = (int)guard_value(g, held_length(g, sequence)) + sequence.count;
  Node **items = NEW(g->arena, Node *, count);
  for (int i = 0; i < count; i++) items[i] = sequence_at(g, sequence, sym_int(g, i));
  return (Value){VALUE_SEQUENCE, count, items};
}
