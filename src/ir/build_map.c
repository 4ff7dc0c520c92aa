// Builders of leaves, elementwise nodes and checks.
#include <inttypes.h>
#include <string.h>

#include "ir/build.h"

Node *ir_arg(Graph *g, DType dtype, Shape shape) {
  return ir_node(g, &(Node){OP_ARG, dtype, shape, .attrs.arg = {g->arg_count++}});
}

// Sizes, masks and single numbers are kept as symbols. Other small tensors stay in memory, so that
// kernels which differ only in their weights share their source.
static bool is_symbolic(DType dtype, int64_t count) {
  return count <= 1 || (count <= MAX_FOLDED && (dtype == I64 || dtype == I32 || dtype == BOOL));
}

Node *ir_constant(Graph *g, DType dtype, Shape shape, Constant *data) {
  int64_t count = shape_count_now(&shape);
  if (!data->host || !is_symbolic(dtype, count))
    return ir_node(g, &(Node){OP_CONST, dtype, shape, .attrs.constant = {data}});
  Sym *elements[MAX_FOLDED];
  for (int i = 0; i < count; i++) elements[i] = sym_int(g, scalar_load(data->host, dtype, i));
  return ir_host(g, dtype, shape, elements);
}

Node *ir_table(Graph *g, DType dtype, Shape shape, const void *elements) {
  size_t bytes = dtype_bytes(dtype, shape_count_now(&shape));
  if (!bytes) return ir_host(g, dtype, shape, NULL);
  void **slot = map_slot(g->arena, &g->tables, elements, bytes);
  if (!*slot) {
    Constant table = {hash_bytes(0, elements, bytes), bytes, arena_copy(g->arena, elements, bytes),
                      NULL};
    *slot = arena_copy(g->arena, &table, sizeof table);
  }
  return ir_constant(g, dtype, shape, *slot);
}

Node *ir_host(Graph *g, DType dtype, Shape shape, Sym **elements) {
  int64_t count = shape_count_now(&shape);
  Sym **resolved = NEW(g->arena, Sym *, count);
  bool constant = true;
  for (int i = 0; i < count; i++) {
    resolved[i] = sym_resolve(elements[i]);
    constant &= sym_is_constant(resolved[i]);
  }
  if (!constant || is_symbolic(dtype, count))
    return ir_node(g, &(Node){OP_HOST, dtype, shape, .elements = resolved});
  void *table = arena_alloc(g->arena, count, dtype_size(dtype));
  for (int i = 0; i < count; i++) scalar_store(table, dtype, i, resolved[i]->value);
  return ir_table(g, dtype, shape, table);
}

Node *ir_scalar(Graph *g, DType dtype, Scalar value) {
  return ir_host(g, dtype, SCALAR_SHAPE, (Sym *[]){sym_int(g, value)});
}

Node *ir_float(Graph *g, DType dtype, double value) {
  return ir_scalar(g, dtype, scalar_cast(scalar_of_double(value), F64, dtype));
}

Node *ir_int(Graph *g, DType dtype, int64_t value) {
  return ir_scalar(g, dtype, scalar_cast(value, I64, dtype));
}

Node *ir_sym(Graph *g, DType dtype, Sym *value) {
  return ir_cast(g, ir_host(g, I64, SCALAR_SHAPE, &value), dtype);
}

Node *ir_full(Graph *g, DType dtype, Shape shape, double value) {
  return ir_broadcast(g, ir_float(g, dtype, value), shape);
}

Node *ir_iota(Graph *g, DType dtype, Sym *count) {
  DType counter = dtype == I64 ? I64 : I32;
  return ir_cast(g, ir_node(g, &(Node){.op = OP_IOTA, .dtype = counter, .shape = SHAPE(count)}),
                 dtype);
}

Node *ir_iota_along(Graph *g, DType dtype, Sym *count, int axis, int rank) {
  Shape shape = {0};
  for (int i = 0; i < rank; i++) shape_push(g, &shape, i == axis ? count : sym_int(g, 1));
  return ir_reshape(g, ir_iota(g, dtype, count), shape);
}

bool ir_as_number(const Node *x, double *out_value) {
  while (x->op == OP_BROADCAST) x = x->in[0];
  if (x->op != OP_HOST || shape_count_now(&x->shape) != 1 || !sym_is_constant(x->elements[0]))
    return false;
  *out_value = scalar_as_double(scalar_cast(x->elements[0]->value, x->dtype, F64));
  return true;
}

bool ir_is_number(const Node *x, double value) {
  double found;
  return ir_as_number(x, &found) && found == value;
}

static void require_operand(Graph *g, Op op, DType dtype) {
  bool needs_float = (op >= OP_SQRT && op <= OP_SIGMOID) || op == OP_POW;
  bool needs_bits = op == OP_NOT || (op >= OP_AND && op <= OP_SHR);
  if (dtype_is_float(dtype) ? needs_bits : needs_float)
    ir_fail(g, "%s does not apply to %s", op_info[op].name, dtype_name(dtype));
}

static void require_same_type(Graph *g, const Node *a, const Node *b) {
  if (a->dtype != b->dtype)
    ir_fail(g, "operands have types %s and %s", dtype_name(a->dtype), dtype_name(b->dtype));
}

static Node *map(Graph *g, Op op, DType dtype, Node **operands, int count) {
  Shape shape = operands[0]->shape;
  for (int i = 1; i < count; i++) shape = shape_broadcast(g, &shape, &operands[i]->shape);
  return ir_node(g,
                 &(Node){.op = op, .dtype = dtype, .shape = shape, .count = count, .in = operands});
}

Node *ir_unary(Graph *g, Op op, Node *x) {
  require_operand(g, op, x->dtype);
  if (op >= OP_FLOOR && op <= OP_ROUND && !dtype_is_float(x->dtype)) return x;
  return map(g, op, x->dtype, &x, 1);
}

Node *ir_binary(Graph *g, Op op, Node *a, Node *b) {
  require_same_type(g, a, b);
  require_operand(g, op, a->dtype);
  return map(g, op, op >= OP_EQ && op <= OP_LE ? BOOL : a->dtype, (Node *[]){a, b}, 2);
}

Node *ir_with(Graph *g, Op op, Node *a, double b) {
  return ir_binary(g, op, a, ir_float(g, a->dtype, b));
}

Node *ir_select(Graph *g, Node *condition, Node *if_true, Node *if_false) {
  require_same_type(g, if_true, if_false);
  return map(g, OP_SELECT, if_true->dtype,
             (Node *[]){ir_cast(g, condition, BOOL), if_true, if_false}, 3);
}

Node *ir_cast(Graph *g, Node *x, DType dtype) {
  if (dtype_carrier(dtype) != dtype || !dtype)
    ir_fail(g, "cannot compute in %s", dtype_name(dtype));
  return x->dtype == dtype ? x : map(g, OP_CAST, dtype, &x, 1);
}

Node *ir_bitcast(Graph *g, Node *x, DType dtype) {
  if (dtype_bits(dtype) != dtype_bits(x->dtype))
    ir_fail(g, "%s and %s differ in size", dtype_name(x->dtype), dtype_name(dtype));
  return x->dtype == dtype ? x : map(g, OP_BITCAST, dtype, &x, 1);
}

Node *ir_widen(Graph *g, Node *x) { return ir_cast(g, x, dtype_accumulator(x->dtype)); }

Status check_failure(const char *what, int64_t value, int64_t limit) {
  if (limit < 0) return fail(STATUS_INVALID, "%s (found %" PRId64 ")", what, value);
  return fail(STATUS_INVALID, "%s (found %" PRId64 ", and the size is %" PRId64 ")", what, value,
              limit);
}

Node *ir_check(Graph *g, Node *x, Node *ok, int64_t harmless, const char *what, Sym *limit) {
  Shape shape = shape_broadcast(g, &x->shape, &ok->shape);
  // Every layer of a decoder checks the same lengths. The first to ask gives its name to the one
  // check, so that all that follows from it is shared too.
  int key[] = {x->id, ok->id};
  void **origin = map_slot(g->arena, &g->check_origins, key, sizeof key);
  if (!*origin) *origin = (void *)g->origin;
  return ir_node(g,
                 &(Node){OP_CHECK, x->dtype, shape, 2, (Node *[]){x, ok},
                         .attrs.check = {what, *origin, limit ? limit : sym_int(g, -1), harmless}});
}

Node *ir_check_index(Graph *g, Node *indices, Sym *size) {
  if (!dtype_is_integer(indices->dtype)) ir_fail(g, "indices are %s", dtype_name(indices->dtype));
  indices = ir_cast(g, indices, I64);
  if (shape_is_empty(&indices->shape)) return indices;
  if (guard_is(g, size, 0)) ir_fail(g, "an index is out of range: the axis is empty");
  Node *bound = ir_sym(g, I64, size);
  Node *ok = ir_binary(g, OP_AND, ir_binary(g, OP_LE, ir_unary(g, OP_NEG, bound), indices),
                       ir_binary(g, OP_LT, indices, bound));
  Node *valid = ir_check(g, indices, ok, 0, "an index is out of range", size);
  return ir_select(g, ir_with(g, OP_LT, valid, 0), ir_add(g, valid, bound), valid);
}

Node *ir_check_divisor(Graph *g, Node *x) {
  if (dtype_is_float(x->dtype)) return x;
  return ir_check(g, x, ir_cast(g, x, BOOL), 1, "an integer is divided by zero", NULL);
}
