// f(y[.., a:b], u), f(y[.., b:c], v) -> f(y, concat(u, v))[.., a:b], f(y, concat(u, v))[.., b:c]
#include "passes/join_epilogues.h"

#include "passes/substitute.h"

enum { MOST_PARTS = 8, MOST_DEPTH = 8 };

typedef struct {
  BY_NODE(NodeList) users;  // a result of the region counts as NULL
  NodeMap replacements;
} Joiner;

// One node for each part of a layer's columns.
typedef struct {
  int count;
  Node *nodes[MOST_PARTS];
  Sym *widths[MOST_PARTS];
} Parts;

static bool is_of_weights(const Node *node, int depth) {
  if (node->op == OP_ARG || depth > MOST_DEPTH) return false;
  for (int i = 0; i < node->count; i++)
    if (!is_of_weights(node->in[i], depth + 1)) return false;
  return true;
}

static bool do_the_same(const Parts *parts) {
  const Node *first = parts->nodes[0];
  for (int i = 0; i < parts->count; i++)
    if (parts->nodes[i]->op != first->op || parts->nodes[i]->dtype != first->dtype) return false;
  return op_info[first->op].class == CLASS_MAP && first->op != OP_CHECK;
}

static bool are_equal(const Parts *a, const Parts *b) {
  for (int i = 0; i < a->count; i++)
    if (a->nodes[i] != b->nodes[i]) return false;
  return true;
}

static Node *join_side(Graph *g, const Parts *parts, int depth);

// The elementwise step of all parts as one node, or NULL. `whole` stands for operands `known`.
static Node *join_step(Graph *g, const Parts *parts, const Parts *known, Node *whole, int depth) {
  if (!do_the_same(parts) || depth > MOST_DEPTH) return NULL;
  Node proto = *parts->nodes[0], *operands[3];
  proto.in = operands;
  proto.shape = SCALAR_SHAPE;
  for (int at = 0; at < proto.count; at++) {
    Parts below = *parts;
    for (int i = 0; i < parts->count; i++) below.nodes[i] = parts->nodes[i]->in[at];
    operands[at] = known && are_equal(&below, known) ? whole : join_side(g, &below, depth + 1);
    if (!operands[at]) return NULL;
    proto.shape = shape_broadcast(g, &proto.shape, &operands[at]->shape);
  }
  return ir_node(g, &proto);
}

// Operands beside the layer's result: one that is the same for every column, or rows of weights.
static Node *join_side(Graph *g, const Parts *parts, int depth) {
  Node *first = parts->nodes[0], *rows[MOST_PARTS];
  bool is_shared = !ir_rank(first) || sym_is(ir_dim(g, first, -1), 1), are_weights = true;
  for (int i = 0; i < parts->count; i++) {
    const Node *node = parts->nodes[i];
    is_shared &= node == first;
    are_weights &= ir_rank(node) <= 1 && node->dtype == first->dtype && is_of_weights(node, 0);
  }
  if (is_shared) return first;
  if (!are_weights) return join_step(g, parts, NULL, NULL, depth);
  for (int i = 0; i < parts->count; i++)
    rows[i] = ir_broadcast(g, parts->nodes[i], SHAPE(parts->widths[i]));
  return ir_concat(g, rows, parts->count, 0);
}

// The user that takes the layer's columns from `start` on, and all of its other axes.
static Node *part_from(const Joiner *j, const Node *layer, const Sym *start) {
  int last = ir_rank(layer) - 1;
  FOR_EACH (each, AT(j->users, layer)) {
    Node *slice = *each;
    bool fits = slice && slice->op == OP_SLICE && sym_same(slice->attrs.slice.start[last], start);
    for (int i = 0; fits && i <= last; i++)
      fits = slice->attrs.slice.step[i] == 1 &&
             (i == last || sym_same(slice->shape.dim[i], layer->shape.dim[i]));
    if (fits) return slice;
  }
  return NULL;
}

static bool find_parts(Graph *g, const Joiner *j, const Node *layer, Parts *out_parts) {
  Sym *start = sym_int(g, 0);
  out_parts->count = AT(j->users, layer).count;
  if (out_parts->count < 2 || out_parts->count > MOST_PARTS) return false;
  for (int i = 0; i < out_parts->count; i++) {
    if (!(out_parts->nodes[i] = part_from(j, layer, start))) return false;
    out_parts->widths[i] = ir_dim(g, out_parts->nodes[i], -1);
    start = sym_add(g, start, out_parts->widths[i]);
  }
  return sym_same(start, ir_dim(g, layer, -1));
}

static bool find_sole_users(const Joiner *j, const Parts *parts, Parts *out_users) {
  *out_users = *parts;
  for (int i = 0; i < parts->count; i++) {
    const NodeList *users = &AT(j->users, parts->nodes[i]);
    Node *user = out_users->nodes[i] = users->items[0];
    if (users->count > 1 || !user || !shape_same(&user->shape, &parts->nodes[i]->shape))
      return false;
  }
  return true;
}

static bool join_layer(Graph *g, const Joiner *j, Node *layer) {
  Parts parts, users;
  if (!is_linear(layer) || !find_parts(g, j, layer, &parts)) return false;
  Node *whole = layer, *next;
  g->origin = layer->origin;
  while (find_sole_users(j, &parts, &users) && (next = join_step(g, &users, &parts, whole, 0)))
    parts = users, whole = next;
  if (whole == layer) return false;
  Sym *start = sym_int(g, 0);
  for (int i = 0; i < parts.count; i++) {
    AT(j->replacements, parts.nodes[i]) = ir_slice(g, whole, -1, start, parts.widths[i], 1);
    start = sym_add(g, start, parts.widths[i]);
  }
  return true;
}

void join_epilogues(Graph *g, Region *region) {
  NodeList order = region_order(g, region);
  Joiner j = {NEW_BY_NODE(g, NodeList), NEW_BY_NODE(g, Node *)};
  FOR_EACH (node, order)
    for (int i = 0; i < (*node)->count; i++) VEC_PUSH(g->arena, AT(j.users, (*node)->in[i]), *node);
  FOR_EACH (result, region->results) VEC_PUSH(g->arena, AT(j.users, *result), NULL);
  bool has_joined = false;
  FOR_EACH (node, order) has_joined |= join_layer(g, &j, *node);
  if (has_joined) substitute(g, region, j.replacements);
}
