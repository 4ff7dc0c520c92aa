// The decomposition is a loop over tokens: with a gate for each element there is no chunked form.
#include "ir/selective_scan.h"

Node *ir_selective_scan(Graph *g, Sym *tokens, Node *const operands[SCAN_STATE + 1],
                        bool exponential) {
  Sym *const *dim = operands[SCAN_STATE]->shape.dim;
  Node *in[SCAN_STATE + 1];
  for (int i = 0; i <= SCAN_STATE; i++) {
    Shape shape = operands[i]->shape;
    if (i != SCAN_STEP && i != SCAN_VALUE) shape.dim[shape.rank - 1] = dim[3];
    in[i] = ir_broadcast(g, ir_cast(g, operands[i], F32), shape);
  }
  Shape shape = SHAPE(sym_add(g, tokens, dim[3]), dim[0], dim[1], dim[2]);
  return ir_node(g, &(Node){OP_SELECTIVE_SCAN, F32, shape, COUNT_OF(in), in,
                            .attrs.selective_scan = {exponential}});
}

Sym *selective_scan_tokens(Graph *g, const Node *node) {
  return sym_sub(g, ir_dim(g, node, 0), ir_dim(g, node->in[SCAN_STATE], 3));
}

static void take_token(Graph *g, void *context, Node *index, Node **values) {
  const Node *node = context;
  Node *x[SCAN_STATE];
  for (int i = 0; i < SCAN_STATE; i++)
    x[i] = sym_is(ir_dim(g, node->in[i], SCAN_TOKENS), 1) ? ir_squeeze(g, node->in[i], axis_bit(0))
                                                          : ir_gather(g, node->in[i], index, 0);
  Node *gate = ir_mul(g, x[SCAN_STEP], x[SCAN_RATE]);
  if (node->attrs.selective_scan.exponential) gate = ir_unary(g, OP_EXP, gate);
  values[0] = ir_add(g, ir_mul(g, gate, values[0]), ir_mul(g, x[SCAN_VALUE], x[SCAN_KEY]));
  Node *sums = ir_reduce(g, OP_ADD, ir_mul(g, values[0], x[SCAN_QUERY]), axis_bit(3));
  values[1] = ir_squeeze(g, sums, axis_bit(3));
}

Node *decompose_selective_scan(Graph *g, Node *node) {
  Node *values[2] = {node->in[SCAN_STATE]};
  ir_loop(g, selective_scan_tokens(g, node), values, 1, 1, take_token, node);
  return ir_concat2(g, values[1], ir_move_axis(g, values[0], 3, 0), 0);
}
