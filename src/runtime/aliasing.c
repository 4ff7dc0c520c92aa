// Which results may be computed in the memory of an argument, as when a cache is both past and
// present.
#include "ir/by_node.h"
#include "ir/causal_conv.h"
#include "ir/gated_delta.h"
#include "runtime/backend.h"

// The value in whose memory the node may be computed, or NULL.
static const Node *overwritten_operand(const Node *node) {
  if (node->op == OP_PICK && node->in[0]->op == OP_GATED_DELTA)
    return node->attrs.pick.result == DELTA_STATE ? node->in[0]->in[DELTA_STATE_OPERAND] : NULL;
  if (node->op == OP_PICK && node->in[0]->op == OP_CAUSAL_CONV)
    return node->attrs.pick.result == CAUSAL_STATE ? node->in[0]->in[CAUSAL_STATE_OPERAND] : NULL;
  int operand = node->op == OP_RESHAPE ? 0 : op_overwrites(node->op);
  return operand < 0 ? NULL : node->in[operand];
}

static int overwritten_arg(const Region *region, NodeCounts users, const Node *node) {
  bool is_updated = false;
  for (; node->op != OP_ARG; node = overwritten_operand(node)) {
    if (!overwritten_operand(node) || (is_updated && AT(users, node) > 1)) return -1;
    is_updated |= node->op != OP_RESHAPE;
  }
  for (int i = 0; AT(users, node) == 1 && i < region->args.count; i++)
    if (region->args.items[i] == node) return i;
  return -1;
}

const int *overwritten_args(Graph *g, const Region *region) {
  NodeCounts users = count_uses(g, region, region_order(g, region));
  int *args = NEW(g->arena, int, region->results.count);
  for (int i = 0; i < region->results.count; i++)
    args[i] = overwritten_arg(region, users, region->results.items[i]);
  return args;
}
