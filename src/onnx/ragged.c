#include "onnx/ragged.h"

int64_t kept_tokens(Lowering *l, const char *attribute) {
  int64_t count = attr_int(l, attribute, 0);
  if (count < 0 || count > MOST_KEPT_TOKENS)
    decline(l, "%s is %lld, not from 0 to %d", attribute, (long long)count, MOST_KEPT_TOKENS);
  return count;
}

Node *captured_slots(Graph *g, Node *wanted, Node *counts, int64_t capacity) {
  wanted =
      check_count(g, require_shape(g, wanted, counts->shape, "capture_count"), sym_int(g, capacity),
                  "capture_count is not from 0 to state_update_capacity");
  Node *taken = ir_binary(g, OP_MIN, wanted, counts);
  return ir_binary(g, OP_LT, ir_iota(g, I64, sym_int(g, capacity)), ir_unsqueeze(g, taken, 1));
}

Node *captured_rows(Graph *g, Node *x, const Ragged *ragged, Node *slots) {
  Sym *tokens = ir_dim(g, x, 0), *one = sym_int(g, 1);
  Node *rows = ir_add(g, ir_unsqueeze(g, ragged->starts, 1), ir_iota(g, I64, ir_dim(g, slots, 1)));
  rows = ir_select(g, slots, rows, ir_sym(g, I64, tokens));
  return ir_gather(g, ir_pad(g, x, 0, sym_int(g, 0), one, NULL), rows, 0);
}
