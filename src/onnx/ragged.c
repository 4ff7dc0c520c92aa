#include "onnx/ragged.h"

int64_t kept_tokens(Lowering *l, const char *attribute) {
  int64_t count = attr_int(l, attribute, 0);
  if (count < 0 || count > MOST_KEPT_TOKENS)
    decline(l, "%s is %lld, not from 0 to %d", attribute, (long long)count, MOST_KEPT_TOKENS);
  return count;
}

Node *captured_slots(Lowering *l, int index, Node *counts, int64_t capacity) {
  Graph *g = l->g;
  Node *wanted = capacity ? input(l, index) : counts;
  if (!shape_guard_equal(g, &wanted->shape, &counts->shape))
    ir_fail(g, "capture_count has shape %s in place of %s", shape_text(g, &wanted->shape),
            shape_text(g, &counts->shape));
  Node *taken = ir_binary(g, OP_MIN, ir_cast(g, wanted, I64), counts);
  return ir_binary(g, OP_LT, ir_iota(g, I64, sym_int(g, capacity)), ir_unsqueeze(g, taken, 1));
}
