// Small tensors are computed on the host, element by element, as symbols. That folds constants, and
// keeps arithmetic on shapes off the device.
#include "ir/fold.h"

#include "ir/build.h"

// How many nodes move_to_host visits before it gives up.
enum { SEARCH_BUDGET = 400 };

static bool is_on_host(const Node *x) {
  return x->op == OP_HOST || (x->op == OP_CONST && x->attrs.constant.data->host &&
                              shape_count_now(&x->shape) <= MAX_HOST_ELEMENTS);
}

static Sym *element(Graph *g, const Node *x, int64_t index) {
  if (x->op == OP_HOST) return sym_resolve(x->elements[index]);
  return sym_int(g, scalar_load(x->attrs.constant.data->host, x->dtype, index));
}

Sym **host_elements(Graph *g, const Node *x) {
  if (!is_on_host(x)) return NULL;
  int64_t count = shape_count_now(&x->shape);
  Sym **elements = NEW(g->arena, Sym *, count);
  for (int64_t i = 0; i < count; i++) elements[i] = element(g, x, i);
  return elements;
}

typedef struct {
  int64_t at[MAX_RANK];
} Point;

static int64_t extent(const Node *x, int axis) { return x->shape.dim[axis]->value; }

static Point unflatten(const Node *x, int64_t index) {
  Point point = {{0}};
  for (int i = ir_rank(x); i-- > 0; index /= extent(x, i)) point.at[i] = index % extent(x, i);
  return point;
}

// The element of `x` at the last coordinates of `at[0..rank)`, broadcasting.
static Sym *element_at(Graph *g, const Node *x, const int64_t *at, int rank) {
  int64_t index = 0;
  for (int i = 0; i < ir_rank(x); i++)
    index = index * extent(x, i) + (extent(x, i) == 1 ? 0 : at[rank - ir_rank(x) + i]);
  return element(g, x, index);
}

static Sym *fold_map(Graph *g, const Node *node, const Point *point) {
  Sym *operands[3] = {0};
  for (int i = 0; i < node->count; i++)
    operands[i] = element_at(g, node->in[i], point->at, ir_rank(node));
  if (node->op != OP_CHECK)
    return sym_apply(g, node->op, node->in[0]->dtype, node->dtype, operands[0], operands[1],
                     operands[2]);
  if (operands[0] && operands[1] && !guard(g, operands[1]))
    arena_raise(g->arena, check_failure(node->attrs.check.what, operands[0]->value,
                                        node->attrs.check.limit->value));
  return operands[0];
}

static Sym *fold_gather(Graph *g, const Node *node, const Point *point) {
  const Node *x = node->in[0], *indices = node->in[1];
  int axis = (int)node->attrs.gather.axis, added = ir_rank(indices) - 1;
  Point source = *point;
  for (int i = axis + 1; i < ir_rank(x); i++) source.at[i] = point->at[i + added];
  source.at[axis] = guard_value(g, element_at(g, indices, point->at + axis, ir_rank(indices)));
  if (source.at[axis] < 0 || source.at[axis] >= extent(x, axis))
    ir_fail(g, "an index is out of range");
  return element_at(g, x, source.at, ir_rank(x));
}

static Sym *fold_reduce(Graph *g, const Node *node, const Point *point) {
  const Node *x = node->in[0];
  Sym *total = NULL;
  for (int64_t index = 0; index < shape_count_now(&x->shape); index++) {
    Point source = unflatten(x, index);
    bool belongs = true;
    for (int i = 0; i < ir_rank(x); i++)
      belongs &= (node->attrs.reduce.axes & axis_bit(i)) || source.at[i] == point->at[i];
    if (!belongs) continue;
    Sym *next = element(g, x, index);
    total = total ? sym_apply(g, node->attrs.reduce.combine, x->dtype, x->dtype, total, next, NULL)
                  : next;
  }
  return total;
}

static Sym *fold_element(Graph *g, const Node *node, int64_t index) {
  Point point = unflatten(node, index), source = point;
  int rank = ir_rank(node);
  if (node->op == OP_IOTA) return sym_int(g, index);
  Node *const *operand = node->in;
  switch (node->op) {
    case OP_RESHAPE: return element(g, *operand, index);
    case OP_GATHER: return fold_gather(g, node, &point);
    case OP_REDUCE: return fold_reduce(g, node, &point);
    case OP_BROADCAST: break;
    case OP_TRANSPOSE:
      for (int i = 0; i < rank; i++) source.at[node->attrs.transpose.perm[i]] = point.at[i];
      break;
    case OP_SLICE:
      for (int i = 0; i < rank; i++)
        source.at[i] =
            guard_value(g, node->attrs.slice.start[i]) + point.at[i] * node->attrs.slice.step[i];
      break;
    case OP_CONCAT:
      for (int axis = (int)node->attrs.concat.axis; source.at[axis] >= extent(*operand, axis);
           operand++)
        source.at[axis] -= extent(*operand, axis);
      break;
    default: return fold_map(g, node, &point);
  }
  return element_at(g, *operand, source.at, rank);
}

static bool can_fold(const Node *node) {
  switch (node->op) {
    case OP_IOTA:
    case OP_RESHAPE:
    case OP_BROADCAST:
    case OP_TRANSPOSE:
    case OP_SLICE:
    case OP_CONCAT:
    case OP_GATHER: return true;
    case OP_REDUCE:
      return !dtype_is_half(node->dtype) && shape_count_now(&node->in[0]->shape) <= MAX_FOLDED;
    default: return op_info[node->op].class == CLASS_MAP && !op_info[node->op].decompose;
  }
}

static bool all_constant(Sym *const *syms, int64_t count) {
  for (int64_t i = 0; i < count; i++)
    if (!sym_is_constant(syms[i])) return false;
  return true;
}

// Whether folding would tie the plan to the value of an index.
static bool takes_guard(const Node *node) {
  if (node->op == OP_SLICE) return !all_constant(node->attrs.slice.start, ir_rank(node));
  if (node->op != OP_GATHER || node->in[1]->op != OP_HOST) return false;
  return !all_constant(node->in[1]->elements, shape_count_now(&node->in[1]->shape));
}

static Node *compute(Graph *g, const Node *node) {
  Sym *elements[MAX_FOLDED];
  for (int i = 0; i < shape_count_now(&node->shape); i++) elements[i] = fold_element(g, node, i);
  return ir_host(g, node->dtype, node->shape, elements);
}

Node *fold_on_host(Graph *g, const Node *proto) {
  if (!can_fold(proto) || !shape_is_static(&proto->shape) ||
      shape_count_now(&proto->shape) > MAX_FOLDED)
    return NULL;
  // A float that is spread out stays one number, which patterns and kernels can see.
  if (proto->op == OP_BROADCAST && dtype_is_float(proto->dtype)) return NULL;
  for (int i = 0; i < proto->count; i++)
    if (!is_on_host(proto->in[i])) return NULL;
  return takes_guard(proto) ? NULL : compute(g, proto);
}

static bool can_move(Graph *g, Node *x, int *budget) {
  if (is_on_host(x)) return true;
  if (x->op == OP_ARG)
    return shape_count_now(&x->shape) <= MAX_HOST_ELEMENTS &&
           g->inputs.to_host(g->inputs.context, x, false);
  if (--*budget < 0 || !can_fold(x) || shape_count_now(&x->shape) > MAX_FOLDED) return false;
  for (int i = 0; i < x->count; i++)
    if (!can_move(g, x->in[i], budget)) return false;
  return true;
}

static Node *move(Graph *g, Node *x) {
  if (is_on_host(x)) return x;
  for (int i = 0; i < ir_rank(x); i++) guard_value(g, x->shape.dim[i]);
  if (x->op == OP_ARG) return g->inputs.to_host(g->inputs.context, x, true);
  Node moved = *x;
  moved.in = NEW(g->arena, Node *, x->count);
  for (int i = 0; i < x->count; i++) moved.in[i] = move(g, x->in[i]);
  return compute(g, &moved);
}

Node *move_to_host(Graph *g, Node *x) {
  int budget = SEARCH_BUDGET;
  return can_move(g, x, &budget) ? move(g, x) : NULL;
}
