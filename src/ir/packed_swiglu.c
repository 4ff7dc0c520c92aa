#include "ir/packed_swiglu.h"

Node *ir_packed_swiglu(Graph *g, Node *gate, Node *linear) {
  Node proto = *gate;
  proto.op = OP_PACKED_SWIGLU;
  proto.count = 2 * gate->count;
  proto.in = NEW(g->arena, Node *, proto.count);
  for (int i = 0; i < gate->count; i++)
    proto.in[i] = gate->in[i], proto.in[gate->count + i] = linear->in[i];
  return ir_node(g, &proto);
}

Node *packed_swiglu_part(Graph *g, const Node *node, int part) {
  Node proto = *node;
  proto.op = OP_PACKED_LINEAR;
  proto.count /= 2;
  if (part) proto.in += proto.count;
  return ir_node(g, &proto);
}

Node *decompose_packed_swiglu(Graph *g, Node *node) {
  Node *gate = packed_swiglu_part(g, node, 0);
  return ir_mul(g, ir_mul(g, gate, ir_unary(g, OP_SIGMOID, gate)), packed_swiglu_part(g, node, 1));
}
