// Operators whose output size depends on the data.
#include "onnx/registry.h"

// The flat positions of the true elements of `mask`, in order.
static Node *true_positions(Lowering *l, Node *mask) {
  Graph *g = l->g;
  mask = ir_flatten(g, mask, 0, ir_rank(mask));
  Sym *size = ir_size(g, mask);
  if (sym_is(size, 0)) return ir_iota(g, I64, size);
  Node *running = keep(l, ir_cumulate(g, OP_ADD, ir_cast(g, mask, I32), 0, false, false));
  Sym *count = read_sym(l, ir_slice(g, running, 0, sym_plus(g, size, -1), sym_int(g, 1), 1));
  // Each true element goes to its place; all others go to a spare one at the end.
  Node *places = ir_select(g, mask, ir_with(g, OP_SUB, running, 1), ir_sym(g, I32, count));
  Node *room = ir_full(g, I32, SHAPE(sym_plus(g, count, 1)), 0);
  Node *positions = ir_scatter(g, SCATTER_REPLACE, room, places, ir_iota(g, I32, size));
  return ir_cast(g, ir_slice(g, positions, 0, sym_int(g, 0), count, 1), I64);
}

static void lower_non_zero(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  if (!ir_rank(x)) x = ir_unsqueeze(g, x, 0);  // as ONNX Runtime has it
  Node *rest = ir_unsqueeze(g, true_positions(l, ir_cast(g, x, BOOL)), 0), *rows[MAX_RANK];
  for (int axis = ir_rank(x) - 1; axis >= 0; axis--) {
    Node *extent = ir_sym(g, I64, ir_dim(g, x, axis));
    rows[axis] = axis ? ir_binary(g, OP_REM, rest, extent) : rest;
    rest = ir_div(g, rest, extent);
  }
  output(l, 0, ir_concat(g, rows, ir_rank(x), 0));
}

const OnnxOp search_ops[] = {
    {"", "NonZero", 9, OPSET_REVIEWED, 1, lower_non_zero},
    {0},
};
