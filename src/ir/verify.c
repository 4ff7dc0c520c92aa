// The invariants that back ends rely on, checked on the current values of the sizes.
#include "ir/graph.h"

static bool broadcasts_to(const Node *x, const Node *node) {
  int skipped = ir_rank(node) - ir_rank(x);
  for (int i = 0; skipped >= 0 && i < ir_rank(x); i++)
    if (!sym_is(x->shape.dim[i], 1) &&
        x->shape.dim[i]->value != node->shape.dim[skipped + i]->value)
      return false;
  return skipped >= 0;
}

static const char *operand_fault(const Node *node, int index) {
  const Node *x = node->in[index];
  OpClass class = op_info[node->op].class;
  if (x->id >= node->id) return "an operand is newer than its user";
  if ((x->dtype == DTYPE_NONE) != (node->op == OP_PICK)) return "several results need a pick";
  if (shape_is_empty(&x->shape) && node->op != OP_LOOP) return "an operand is empty";
  if ((class == CLASS_MAP || node->op == OP_BROADCAST) && !broadcasts_to(x, node))
    return "an operand does not broadcast";
  if ((class == CLASS_VIEW || class == CLASS_MOVE) && index == 0 && x->dtype != node->dtype)
    return "moving data changes its type";
  if (node->op >= OP_ADD && node->op <= OP_LE && x->dtype != node->in[0]->dtype)
    return "the operands differ in type";
  if (node->op == OP_RESHAPE && shape_count_now(&x->shape) != shape_count_now(&node->shape))
    return "a reshape changes the number of elements";
  return NULL;
}

static const char *node_fault(const Node *node, bool is_argument) {
  if (node->op == OP_ARG && !is_argument) return "an argument belongs to another region";
  if (dtype_carrier(node->dtype) != node->dtype) return "its type is no IR type";
  if (node->op == OP_HOST && !shape_is_static(&node->shape) && !shape_is_empty(&node->shape))
    return "a host tensor has a dynamic shape";
  const Region *body = node_region(node);
  if (body && body->args.count != 1 + node->count) return "its body takes other arguments";
  for (int i = 0; i < node->count; i++) {
    const char *fault = operand_fault(node, i);
    if (fault) return fault;
  }
  return NULL;
}

void region_verify(Graph *g, const Region *region) {
  NodeList order = region_order(g, region);
  for (int n = 0; n < order.count; n++) {
    const Node *node = order.items[n];
    const char *fault = node_fault(node, n < region->args.count);
    if (fault)
      arena_raise(g->arena,
                  fail(STATUS_INTERNAL, "invalid IR in %s from %s: %s", op_info[node->op].name,
                       node->origin ? node->origin : "no node", fault));
    if (node_region(node)) region_verify(g, node_region(node));
  }
}
