#include "passes/all_trips.h"

static Node *argument(Graph *g, const Node *loop, const Node *arg) {
  const NodeList *args = &node_region(loop)->args;
  if (arg == args->items[0]) return ir_iota(g, I64, loop->attrs.loop.trips);
  for (int i = (int)loop->attrs.loop.carried; i < loop->count; i++)
    if (arg == args->items[1 + i]) return ir_unsqueeze(g, loop->in[i], 0);
  return NULL;
}

// The trips join the indices. The loop's own index picks every row, which needs no copy.
static Node *gathered(Graph *g, const Node *loop, const Node *node, Node *x, Node *indices) {
  int64_t axis = node->attrs.gather.axis;
  if (sym_is(ir_dim(g, indices, 0), 1))
    return ir_gather(g, x, ir_squeeze(g, indices, axis_bit(0)), 1 + axis);
  if (!sym_is(ir_dim(g, x, 0), 1)) return NULL;
  x = ir_squeeze(g, x, axis_bit(0));
  bool takes_all = node->in[1] == node_region(loop)->args.items[0] &&
                   sym_same(ir_dim(g, x, axis), loop->attrs.loop.trips);
  return ir_move_axis(g, takes_all ? x : ir_gather(g, x, indices, axis), axis, 0);
}

// Moves the attributes that name axes up by one. It says whether the operation is known.
static bool shift_axes(Graph *g, const Node *node, Attrs *attrs) {
  for (int i = ir_rank(node); i >= 0; i--) {
    if (node->op == OP_TRANSPOSE)
      attrs->transpose.perm[i] = i ? attrs->transpose.perm[i - 1] + 1 : 0;
    if (node->op != OP_SLICE) continue;
    attrs->slice.start[i] = i ? attrs->slice.start[i - 1] : sym_int(g, 0);
    attrs->slice.step[i] = i ? attrs->slice.step[i - 1] : 1;
  }
  switch (node->op) {
    case OP_REDUCE: attrs->reduce.axes <<= 1; return true;
    case OP_TRANSPOSE:
    case OP_SLICE:
    case OP_RESHAPE:
    case OP_BROADCAST:
    case OP_MATMUL: return true;
    default: return op_info[node->op].class == CLASS_MAP;
  }
}

Node *in_all_trips(Graph *g, const Node *loop, const Node *node, NodeMap values) {
  if (ir_rank(node) == MAX_RANK || node->count > 3) return NULL;
  if (node->op == OP_ARG) return argument(g, loop, node);
  if (!node->count) return ir_unsqueeze(g, (Node *)node, 0);
  Node *in[3] = {0},
       proto = {node->op, node->dtype, SHAPE(sym_int(g, 1)), node->count, in, node->attrs};
  for (int i = 0; i < node->count; i++) {
    if (!(in[i] = AT(values, node->in[i]))) return NULL;
    if (!sym_is(ir_dim(g, in[i], 0), 1)) proto.shape.dim[0] = loop->attrs.loop.trips;
  }
  if (node->op == OP_GATHER) return gathered(g, loop, node, in[0], in[1]);
  if (!shift_axes(g, node, &proto.attrs)) return NULL;
  shape_extend(g, &proto.shape, &node->shape, 0, ir_rank(node));
  for (int i = 0; node->op != OP_RESHAPE && i < node->count; i++)
    while (ir_rank(in[i]) < proto.shape.rank) in[i] = ir_unsqueeze(g, in[i], 1);
  return ir_node(g, &proto);
}

static int64_t by_trip(const Node *x) {
  const Sym *trips = x->shape.dim[0];
  return sym_is(trips, 1) ? 0 : shape_count_now(&x->shape) / trips->value;
}

bool outgrows(const Node *x, Node *const *sources, int count, int64_t elements) {
  for (int i = 0; i < count; i++)
    if (by_trip(sources[i]) >= by_trip(x)) return false;
  return by_trip(x) >= elements;
}
