// Builders of the nodes that combine elements, and of regions and effects.
#include "ir/build.h"

Node *ir_reduce(Graph *g, Op combine, Node *x, uint32_t axes) {
  Shape shape = x->shape;
  if (axes >> shape.rank) ir_fail(g, "shape %s has too few axes", shape_text(g, &shape));
  for (int i = 0; i < shape.rank; i++) {
    if (sym_is(shape.dim[i], 1)) axes &= ~axis_bit(i);
    if (axes & axis_bit(i)) shape.dim[i] = sym_int(g, 1);
  }
  if (!axes) return x;
  if (shape_is_empty(&x->shape))
    return ir_broadcast(g, ir_scalar(g, x->dtype, scalar_identity(combine, x->dtype)), shape);
  return ir_node(g, &(Node){OP_REDUCE, x->dtype, shape, 1, &x, .attrs.reduce = {combine, axes}});
}

Node *ir_mean(Graph *g, Node *x, uint32_t axes) {
  DType wide = dtype_is_float(x->dtype) ? dtype_accumulator(x->dtype) : x->dtype == U64 ? U64 : I64;
  Node *sum = ir_reduce(g, OP_ADD, ir_cast(g, x, wide), axes);
  Sym *count = sym_int(g, 1);
  for (int i = 0; i < ir_rank(x); i++)
    if (axes & axis_bit(i)) count = sym_mul(g, count, x->shape.dim[i]);
  return ir_cast(g, ir_div(g, sum, ir_sym(g, wide, count)), x->dtype);
}

Node *ir_argmax(Graph *g, Node *x, int64_t axis, bool smallest) {
  int at = ir_axis(g, axis, ir_rank(x));
  Shape shape = x->shape;
  shape.dim[at] = sym_int(g, 1);
  if (shape_is_empty(&x->shape) && !shape_is_empty(&shape))
    ir_fail(g, "axis %d of shape %s is empty", at, shape_text(g, &x->shape));
  return ir_node(g, &(Node){OP_ARGMAX, I64, shape, 1, &x, .attrs.argmax = {at, smallest}});
}

Node *ir_cumulate(Graph *g, Op combine, Node *x, int64_t axis, bool reverse, bool exclusive) {
  Node *wide = ir_widen(g, x);
  Node proto = {
      OP_CUMULATE, wide->dtype,
      x->shape,    1,
      &wide,       .attrs.cumulate = {combine, ir_axis(g, axis, ir_rank(x)), reverse, exclusive}};
  return ir_cast(g, ir_node(g, &proto), x->dtype);
}

Node *ir_argsort(Graph *g, Node *x, int64_t axis) {
  return ir_node(g, &(Node){OP_ARGSORT, I64, x->shape, 1, &x,
                            .attrs.argsort = {ir_axis(g, axis, ir_rank(x))}});
}

Node *ir_scatter(Graph *g, Op combine, Node *x, Node *indices, Node *updates) {
  return ir_scatter_groups(g, combine, x, indices, updates, ir_size(g, indices));
}

Node *ir_scatter_groups(Graph *g, Op combine, Node *x, Node *indices, Node *updates, Sym *group) {
  Shape rows = SHAPE(ir_dim(g, indices, 0));
  shape_extend(g, &rows, &x->shape, 1, ir_rank(x));
  if (ir_rank(indices) != 1 || updates->dtype != x->dtype || !ir_rank(x) ||
      !shape_guard_equal(g, &rows, &updates->shape))
    ir_fail(g, "updates of shape %s do not fit data of shape %s", shape_text(g, &updates->shape),
            shape_text(g, &x->shape));
  if (shape_is_empty(&rows)) return x;
  return ir_node(g, &(Node){OP_SCATTER, x->dtype, x->shape, 3, (Node *[]){x, indices, updates},
                            .attrs.scatter = {combine, false, group}});
}

Node *ir_matmul(Graph *g, Node *a, Node *b) {
  if (!ir_rank(a) || !ir_rank(b) || a->dtype != b->dtype ||
      !guard_equal(g, ir_dim(g, a, -1), ir_dim(g, b, ir_rank(b) > 1 ? -2 : 0)))
    ir_fail(g, "cannot multiply %s %s by %s %s", dtype_name(a->dtype), shape_text(g, &a->shape),
            dtype_name(b->dtype), shape_text(g, &b->shape));
  if (ir_rank(b) == 1) {
    Node *column = ir_matmul(g, a, ir_unsqueeze(g, b, 1));
    return ir_squeeze(g, column, axis_bit(ir_rank(column) - 1));
  }
  if (ir_rank(a) == 1) {
    Node *row = ir_matmul(g, ir_unsqueeze(g, a, 0), b);
    return ir_squeeze(g, row, axis_bit(ir_rank(row) - 2));
  }
  int rank = (int)max64(ir_rank(a), ir_rank(b));
  Node *operands[] = {ir_with_rank(g, a, rank), ir_with_rank(g, b, rank)};
  Shape left = operands[0]->shape, right = operands[1]->shape;
  left.rank = right.rank = rank - 2;
  Shape shape = shape_broadcast(g, &left, &right);
  shape_push(g, &shape, ir_dim(g, a, -2));
  shape_push(g, &shape, ir_dim(g, b, -1));
  if (sym_is(ir_dim(g, a, -1), 0)) return ir_full(g, a->dtype, shape, 0);
  return ir_node(
      g, &(Node){.op = OP_MATMUL, .dtype = a->dtype, .shape = shape, .count = 2, .in = operands});
}

Node *ir_pick(Graph *g, Node *several, int result, DType dtype, Shape shape) {
  return ir_node(g, &(Node){OP_PICK, dtype, shape, 1, &several, .attrs.pick = {result}});
}

// What `node` stands for inside the body: itself, or a new argument if it is computed outside.
static Node *capture(Graph *g, Region *body, NodeList *operands, NodeMap inside, Node *node) {
  if (AT(inside, node)) return AT(inside, node);
  if (op_info[node->op].class == CLASS_LEAF && node->op != OP_ARG) return node;
  VEC_PUSH(g->arena, *operands, node);
  VEC_PUSH(g->arena, body->args, ir_arg(g, node->dtype, node->shape));
  return AT(inside, node) = body->args.items[body->args.count - 1];
}

// Closes `body` over all that does not depend on its arguments, which so stays out of the loop.
static void close_body(Graph *g, Region *body, NodeList *operands) {
  NodeList order = region_order_from(g, body, body->args.items[0]->id);
  NodeMap inside = NEW_BY_NODE(g, Node *);
  NodeSet varies = NEW_BY_NODE(g, bool);
  FOR_EACH (arg, body->args) AT(inside, *arg) = *arg, AT(varies, *arg) = true;
  FOR_EACH (each, order) {
    Node *node = *each;
    for (int i = 0; i < node->count; i++) AT(varies, node) |= AT(varies, node->in[i]);
    if (!AT(varies, node) || !node->count) continue;
    Node **mapped = NEW(g->arena, Node *, node->count);
    for (int i = 0; i < node->count; i++)
      mapped[i] = capture(g, body, operands, inside, node->in[i]);
    AT(inside, node) = ir_rebuild(g, node, mapped);
  }
  FOR_EACH (result, body->results) *result = capture(g, body, operands, inside, *result);
}

void ir_loop(Graph *g, Sym *trips, Node **values, int carried, int stacked, LoopBody *body,
             void *context) {
  Region *region = NEW(g->arena, Region, 1);
  NodeList operands = {0};
  VEC_PUSH(g->arena, region->args, ir_arg(g, I64, SCALAR_SHAPE));
  for (int i = 0; i < carried; i++) {
    VEC_PUSH(g->arena, operands, values[i]);
    VEC_PUSH(g->arena, region->args, values[i] = ir_arg(g, values[i]->dtype, values[i]->shape));
  }
  body(g, context, region->args.items[0], values);
  for (int i = 0; i < carried + stacked; i++) VEC_PUSH(g->arena, region->results, values[i]);
  for (int i = 0; i < carried; i++)
    if (values[i]->dtype != operands.items[i]->dtype ||
        !shape_guard_equal(g, &values[i]->shape, &operands.items[i]->shape))
      ir_fail(g, "a carried value changes from shape %s to %s",
              shape_text(g, &operands.items[i]->shape), shape_text(g, &values[i]->shape));
  close_body(g, region, &operands);
  bool runs = guard_less(g, sym_int(g, 0), trips);
  Node *loop = ir_node(g, &(Node){OP_LOOP, DTYPE_NONE, SCALAR_SHAPE, operands.count, operands.items,
                                  .attrs.loop = {region, trips, carried}});
  for (int i = 0; i < carried + stacked; i++) {
    Shape shape = i < carried ? SCALAR_SHAPE : SHAPE(runs ? trips : sym_int(g, 0));
    shape_extend(g, &shape, &values[i]->shape, 0, ir_rank(values[i]));
    values[i] =
        i < carried && !runs ? operands.items[i] : ir_pick(g, loop, i, values[i]->dtype, shape);
  }
}

Node *ir_token(Graph *g) {
  if (!g->token) g->token = g->inputs.token(g->inputs.context);
  return g->token;
}

Node *ir_effect(Graph *g, Node *x) {
  Node *token = ir_token(g);
  if (!shape_is_empty(&x->shape))
    g->token = ir_node(g, &(Node){.op = OP_AFTER,
                                  .dtype = token->dtype,
                                  .shape = token->shape,
                                  .count = 2,
                                  .in = (Node *[]){token, x}});
  return x;
}
