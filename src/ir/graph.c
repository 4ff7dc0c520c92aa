// The pool of nodes: interning, limits, and traversal.
#include "ir/graph.h"

#include <stdlib.h>
#include <string.h>

#include "ir/cached_attention.h"
#include "ir/causal_conv.h"
#include "ir/experts.h"
#include "ir/fold.h"
#include "ir/fused.h"
#include "ir/gated_delta.h"
#include "ir/packed.h"
#include "ir/quantized.h"
#include "ir/recurrence.h"
#include "ir/selective_scan.h"

const OpInfo op_info[OP_COUNT] = {
#define OP(NAME, name, class, attributes, decompose) {name, CLASS_##class, attributes, decompose},
#include "ir/ops.def"
#undef OP
};

int op_overwrites(Op op) { return op == OP_SCATTER ? 0 : -1; }

bool attr_next(Op op, AttrField *field) {
  const char *at = field->rest ? field->rest : op_info[op].attributes;
  const char *colon = strchr(at, ':');
  if (!colon) return false;
  int count = (int)strtol(colon + 2, NULL, 10);
  bool per_axis = colon[2] == '*';
  const char *space = strchr(colon, ' ');
  *field = (AttrField){.name = at,
                       .name_length = (int)(colon - at),
                       .kind = colon[1],
                       .first = field->first + field->words,
                       .words = per_axis ? MAX_RANK
                                : count  ? count
                                         : 1,
                       .per_axis = per_axis,
                       .rest = space ? space + 1 : ""};
  return true;
}

void ir_fail(Graph *g, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  Status status = fail_va(STATUS_INVALID, format, arguments);
  va_end(arguments);
  arena_raise(g->arena, status);
}

void ir_refuse(Graph *g, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  Status status = fail_va(STATUS_UNSUPPORTED, format, arguments);
  va_end(arguments);
  arena_raise(g->arena, status);
}

// Afterwards each dimension is the constant 0, or positive and within the limits in every run.
static void settle_shape(Graph *g, Shape *shape) {
  __int128 count = 1;
  for (int i = 0; i < shape->rank; i++) {
    Sym *dim = shape->dim[i];
    if (dim->value < 0) ir_fail(g, "shape %s has a negative size", shape_text(g, shape));
    if (!dim->value) {
      guard_value(g, dim);
    } else if (!sym_is_constant(dim)) {
      guard_less(g, sym_int(g, 0), dim);
      guard_less(g, sym_int(g, MAX_DIMENSION), dim);
      if (dim->value <= MAX_DIMENSION) sym_narrow(dim, 1, MAX_DIMENSION);
    }
    count *= dim->value ? dim->value : 1;
    if (dim->value > MAX_DIMENSION || count > MAX_ELEMENTS)
      ir_refuse(g, "shape %s is past the limit of 2^31 - 1 for an axis or 2^40 for a tensor",
                shape_text(g, shape));
    shape->dim[i] = sym_resolve(dim);
  }
  if (!shape_is_static(shape))
    guard_less(g, sym_int(g, MAX_ELEMENTS), shape_product(g, shape, 0, shape->rank));
}

static Node *intern(Graph *g, Node *proto) {
  int attr_words = 0;
  for (AttrField field = {0}; attr_next(proto->op, &field);) {
    attr_words = field.first + field.words;
    Sym **syms = (Sym **)&proto->attrs.words[field.first];
    for (int i = 0; field.kind == 's' && i < field.words; i++)
      if (syms[i]) syms[i] = sym_resolve(syms[i]);
  }
  int elements = proto->op == OP_HOST ? (int)shape_count_now(&proto->shape) : 0;
  int rank = proto->shape.rank, words = 1 + rank + attr_words + proto->count + elements;
  int64_t nearby[64];
  int64_t *key = words <= COUNT_OF(nearby) ? nearby : NEW(g->arena, int64_t, words), *next = key;
  *next++ = proto->op | proto->dtype << 8 | rank << 16;
  for (int i = 0; i < rank; i++) *next++ = proto->shape.dim[i]->id;
  for (int i = 0; i < attr_words; i++) *next++ = proto->attrs.words[i];
  for (int i = 0; i < proto->count; i++) *next++ = proto->in[i]->id;
  for (int i = 0; i < elements; i++) *next++ = proto->elements[i]->id;

  void **slot = map_slot(g->arena, &g->nodes, key, words * sizeof *key);
  if (*slot) return *slot;
  Node *node = *slot = arena_copy(g->arena, proto, sizeof *proto);
  node->in = arena_copy(g->arena, proto->in, proto->count * sizeof(Node *));
  if (elements) node->elements = arena_copy(g->arena, proto->elements, elements * sizeof(Sym *));
  node->id = g->node_count++;
  if (!node->origin) node->origin = g->origin;
  return node;
}

Node *ir_node(Graph *g, const Node *proto) {
  Node settled = *proto;
  settle_shape(g, &settled.shape);
  if (shape_is_empty(&settled.shape) && settled.op != OP_ARG)
    return intern(g, &(Node){.op = OP_HOST, .dtype = settled.dtype, .shape = settled.shape});
  Node *simpler = simplify(g, &settled);
  if (!simpler) simpler = fold_on_host(g, &settled);
  return simpler ? simpler : intern(g, &settled);
}

Node *ir_rebuild(Graph *g, const Node *node, Node **operands) {
  Node proto = *node;
  proto.in = operands;
  return ir_node(g, &proto);
}

Node *ir_rebuild_on(Graph *g, const Node *node, Node *first) {
  Node **operands = arena_copy(g->arena, node->in, node->count * sizeof(Node *));
  operands[0] = first;
  return ir_rebuild(g, node, operands);
}

Region *node_region(const Node *node) { return node->op == OP_LOOP ? node->attrs.loop.body : NULL; }

NodeList region_order(Graph *g, const Region *region) { return region_order_from(g, region, 0); }

// Depth first, without recursion: models can be chains of any length.
NodeList region_order_from(Graph *g, const Region *region, int first_id) {
  typedef struct {
    Node *node;
    int next;
  } Visit;
  VEC(Visit) stack = {0};
  NodeList order = {0};
  NodeSet seen = NEW_BY_NODE(g, bool);
  FOR_EACH (arg, region->args) {
    if (!AT(seen, *arg)) VEC_PUSH(g->arena, order, *arg);
    AT(seen, *arg) = true;
  }
  Node top = {.count = region->results.count, .in = region->results.items};
  VEC_PUSH(g->arena, stack, {&top, 0});
  while (stack.count > 1 || stack.items[0].next < top.count) {
    Visit *visit = &stack.items[stack.count - 1];
    if (visit->next == visit->node->count) {
      VEC_PUSH(g->arena, order, visit->node);
      stack.count--;
      continue;
    }
    Node *operand = visit->node->in[visit->next++];
    if (operand->id >= first_id && !AT(seen, operand)) VEC_PUSH(g->arena, stack, {operand, 0});
    AT(seen, operand) = true;
  }
  return order;
}
