// Attributes and inputs of the operators of ai.onnx.ml.
#include "onnx/classical.h"

Floats attr_floats(Lowering *l, const char *name) {
  const OnnxAttr *attr = attr_find(l, name, ATTR_FLOATS);
  return attr ? (Floats){attr->count, attr->floats} : (Floats){0};
}

Node *floats_node(Graph *g, Floats floats) {
  return ir_table(g, F32, SHAPE(sym_int(g, floats.count)), floats.items);
}

Node *ints_node(Graph *g, Ints ints) {
  return ir_table(g, I64, SHAPE(sym_int(g, ints.count)), ints.items);
}

Node *samples_input(Lowering *l, int index) {
  Node *x = ir_cast(l->g, input(l, index), F32);
  return ir_rank(x) < 2 ? ir_with_rank(l->g, x, 2) : ir_flatten(l->g, x, 1, ir_rank(x));
}
