// Identities that hold whatever else uses a node, applied as each node is made. None changes a bit
// of any result.
#include <string.h>

#include "ir/build.h"
#include "ir/fold.h"

static Node *same_on(Graph *g, const Node *proto, Node *operand) {
  return ir_rebuild(g, proto, &operand);
}

static Node *simplify_reshape(Graph *g, const Node *proto) {
  Node *x = proto->in[0];
  if (shape_same(&x->shape, &proto->shape)) return x;
  if (x->op == OP_RESHAPE) return same_on(g, proto, x->in[0]);
  if (x->op == OP_CONST) return ir_constant(g, x->dtype, proto->shape, x->attrs.constant.data);
  if (x->op == OP_BROADCAST && sym_is(ir_size(g, x->in[0]), 1))
    return ir_broadcast(g, ir_reshape(g, x->in[0], SCALAR_SHAPE), proto->shape);
  return NULL;
}

static Node *simplify_transpose(Graph *g, const Node *proto) {
  Node *x = proto->in[0];
  const int64_t *perm = proto->attrs.transpose.perm;
  if (x->op == OP_TRANSPOSE) {
    int64_t composed[MAX_RANK] = {0};
    for (int i = 0; i < ir_rank(x); i++) composed[i] = x->attrs.transpose.perm[perm[i]];
    return ir_transpose(g, x->in[0], composed);
  }
  for (int i = 0; i < ir_rank(x); i++)
    if (perm[i] != i) return NULL;
  return x;
}

static Node *simplify_slice(Graph *g, const Node *proto) {
  Node *x = proto->in[0];
  bool whole = shape_same(&x->shape, &proto->shape);
  for (int i = 0; i < ir_rank(x); i++) whole &= proto->attrs.slice.step[i] == 1;
  if (whole) return x;
  if (x->op != OP_SLICE) return NULL;
  Node merged = *proto;
  for (int i = 0; i < ir_rank(x); i++) {
    int64_t step = x->attrs.slice.step[i];
    merged.attrs.slice.start[i] =
        sym_add(g, x->attrs.slice.start[i], sym_times(g, proto->attrs.slice.start[i], step));
    merged.attrs.slice.step[i] *= step;
    if (merged.attrs.slice.step[i] > MAX_DIMENSION || merged.attrs.slice.step[i] < -MAX_DIMENSION)
      return NULL;
  }
  return same_on(g, &merged, x->in[0]);
}

// Small constant vectors, such as biases, are joined on the host.
static Node *join_vectors(Graph *g, const Node *proto) {
  size_t bytes = 0;
  for (int i = 0; i < proto->count; i++)
    if (ir_rank(proto) != 1 || proto->in[i]->op != OP_CONST ||
        !proto->in[i]->attrs.constant.data->host)
      return NULL;
  char *joined = arena_alloc(g->arena, shape_count_now(&proto->shape), dtype_size(proto->dtype));
  for (int i = 0; i < proto->count; i++) {
    const Constant *part = proto->in[i]->attrs.constant.data;
    memcpy(joined + bytes, part->host, part->bytes);
    bytes += part->bytes;
  }
  return ir_table(g, proto->dtype, proto->shape, joined);
}

// Neighbouring slices of one tensor are one slice of it.
static Node *simplify_concat(Graph *g, const Node *proto) {
  Node *first = proto->in[0];
  if (proto->count == 1) return first;
  int axis = (int)proto->attrs.concat.axis;
  if (first->op != OP_SLICE) return join_vectors(g, proto);
  Sym *next = first->attrs.slice.start[axis];
  for (int p = 0; p < proto->count; p++) {
    const Node *part = proto->in[p];
    if (part->op != OP_SLICE || part->in[0] != first->in[0]) return NULL;
    for (int i = 0; i < ir_rank(part); i++)
      if (part->attrs.slice.step[i] != 1 ||
          !sym_same(part->attrs.slice.start[i], i == axis ? next : first->attrs.slice.start[i]))
        return NULL;
    next = sym_add(g, next, part->shape.dim[axis]);
  }
  Node joined = *first;
  joined.shape = proto->shape;
  return ir_node(g, &joined);
}

static Node *simplify_pad(Graph *g, const Node *proto) {
  Node *x = proto->in[0];
  if (shape_same(&x->shape, &proto->shape)) return x;
  if (x->op != OP_PAD || x->in[1] != proto->in[1]) return NULL;
  Node merged = *proto;
  for (int i = 0; i < ir_rank(x); i++)
    merged.attrs.pad.before[i] = sym_add(g, x->attrs.pad.before[i], proto->attrs.pad.before[i]);
  return ir_rebuild(g, &merged, x->in);
}

// One index that the host knows makes a slice.
static Node *simplify_gather(Graph *g, const Node *proto) {
  Node *indices = proto->in[1];
  if (indices->op != OP_HOST || shape_count_now(&indices->shape) != 1) return NULL;
  Node *row =
      ir_slice(g, proto->in[0], proto->attrs.gather.axis, indices->elements[0], sym_int(g, 1), 1);
  return ir_reshape(g, row, proto->shape);
}

static bool holds_all_of(DType wide, DType narrow) {
  if (narrow == BOOL) return true;
  if (dtype_bits(wide) <= dtype_bits(narrow)) return false;
  if (dtype_is_float(narrow)) return dtype_is_float(wide);
  return dtype_is_signed(wide) || (dtype_is_unsigned(wide) && dtype_is_unsigned(narrow));
}

// The operand that an elementwise node leaves as it is, or NULL.
static Node *unchanged_operand(const Node *proto) {
  Node *a = proto->in[0], *b = proto->count > 1 ? proto->in[1] : a;
  bool exact = !dtype_is_float(proto->dtype);  // -0.0 + 0 is 0.0
  switch (proto->op) {
    case OP_ADD: return !exact ? NULL : ir_is_number(b, 0) ? a : ir_is_number(a, 0) ? b : NULL;
    case OP_SUB: return exact && ir_is_number(b, 0) ? a : NULL;
    case OP_MUL: return ir_is_number(b, 1) ? a : ir_is_number(a, 1) ? b : NULL;
    case OP_DIV:
    case OP_POW: return ir_is_number(b, 1) ? a : NULL;
    case OP_CHECK: return ir_is_number(b, 1) ? a : NULL;
    case OP_SELECT: return ir_is_number(a, 1) ? b : ir_is_number(a, 0) ? proto->in[2] : NULL;
    case OP_AND:
      if (proto->dtype != BOOL) return NULL;
      return ir_is_number(b, 1) ? a : ir_is_number(a, 1) ? b : NULL;
    default: return NULL;
  }
}

// Broadcasts move behind elementwise nodes, which then work on fewer elements.
static Node *sink_broadcasts(Graph *g, const Node *proto) {
  Node *operands[3] = {0};
  Node narrow = *proto;
  narrow.shape = SCALAR_SHAPE;
  bool found = false;
  for (int i = 0; i < proto->count; i++) {
    found |= proto->in[i]->op == OP_BROADCAST;
    operands[i] = proto->in[i]->op == OP_BROADCAST ? proto->in[i]->in[0] : proto->in[i];
  }
  if (!found) return NULL;
  for (int i = 0; i < proto->count; i++)
    narrow.shape = shape_broadcast(g, &narrow.shape, &operands[i]->shape);
  return ir_broadcast(g, ir_rebuild(g, &narrow, operands), proto->shape);
}

static Node *simplify_map(Graph *g, const Node *proto) {
  Node *x = proto->in[0], *unchanged = unchanged_operand(proto);
  if (unchanged) return ir_broadcast(g, unchanged, proto->shape);
  if (proto->op == OP_POW && ir_is_number(proto->in[1], 2))
    return ir_broadcast(g, ir_mul(g, x, x), proto->shape);
  if (proto->op == OP_CAST && x->op == OP_CAST && holds_all_of(x->dtype, x->in[0]->dtype))
    return ir_cast(g, x->in[0], proto->dtype);
  return sink_broadcasts(g, proto);
}

static Node *simplify_broadcast(Graph *g, const Node *proto) {
  Node *x = proto->in[0];
  if (x->op == OP_BROADCAST) return same_on(g, proto, x->in[0]);
  if (!sym_same(ir_size(g, x), shape_product(g, &proto->shape, 0, ir_rank(proto)))) return NULL;
  return ir_reshape(g, x, proto->shape);
}

Node *simplify(Graph *g, const Node *proto) {
  switch (proto->op) {
    case OP_RESHAPE: return simplify_reshape(g, proto);
    case OP_BROADCAST: return simplify_broadcast(g, proto);
    case OP_TRANSPOSE: return simplify_transpose(g, proto);
    case OP_SLICE: return simplify_slice(g, proto);
    case OP_CONCAT: return simplify_concat(g, proto);
    case OP_PAD: return simplify_pad(g, proto);
    case OP_GATHER: return simplify_gather(g, proto);
    default: return op_info[proto->op].class == CLASS_MAP ? simplify_map(g, proto) : NULL;
  }
}
