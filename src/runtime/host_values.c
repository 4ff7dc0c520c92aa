#include "runtime/host_values.h"

#include "ir/build.h"

enum { MOST_DEPTH = 8 };

// The plan's input that the node stands for, or -1.
static int input_index(const Plan *plan, const Node *arg) {
  for (int i = 0; i < plan->tensors.count; i++)
    if (plan->tensors.items[i].arg == arg) return i;
  return -1;
}

static bool sums_last_axis(const Node *node) {
  return node->op == OP_REDUCE && node->attrs.reduce.combine == OP_ADD &&
         node->attrs.reduce.axes == axis_bit(ir_rank(node) - 1);
}

static bool can_compute(Plan *plan, const Slot *slots, const Node *node, int depth, bool commit) {
  Graph *g = &plan->graph;
  if (!dtype_is_signed(node->dtype) || depth > MOST_DEPTH) return false;
  if (node->op == OP_HOST) return true;
  if (node->op == OP_CONST) return node->attrs.constant.data->host;
  if (node->op == OP_ARG) {
    int index = input_index(plan, node);
    if (index < 0) return false;
    PlanTensor *input = &plan->tensors.items[index];
    input->on_host |= commit;
    return !slots[input->slot].items[input->item->value]->memory.on_device;
  }
  bool is_map = node->op == OP_CAST || node->op == OP_ADD || node->op == OP_SUB;
  if (!is_map && node->op != OP_RESHAPE && !sums_last_axis(node)) return false;
  for (int i = 0; i < node->count; i++) {
    Sym *size = ir_size(g, node->in[i]);
    if (is_map && !sym_is(size, 1) && !sym_same(size, ir_size(g, node))) return false;
    if (!can_compute(plan, slots, node->in[i], depth + 1, commit)) return false;
  }
  return true;
}

bool claim_host_value(Plan *plan, const Slot *slots, const Node *node) {
  return can_compute(plan, slots, node, 0, false) && can_compute(plan, slots, node, 0, true);
}

static int64_t count_of(Frame *frame, const Node *node) {
  int64_t dims[MAX_RANK];
  return shape_eval(&node->shape, &frame->bindings, dims);
}

static const int64_t *widened(Arena *arena, const void *elements, DType dtype, int64_t count) {
  if (dtype == I64 && (uintptr_t)elements % sizeof(int64_t) == 0) return elements;
  int64_t *values = NEW(arena, int64_t, count);
  for (int64_t i = 0; i < count; i++) values[i] = scalar_load(elements, dtype, i);
  return values;
}

static int64_t sum(const int64_t *values, int64_t count, DType dtype) {
  uint64_t total = 0;
  for (int64_t i = 0; i < count; i++) total += (uint64_t)values[i];
  return scalar_cast((int64_t)total, I64, dtype);
}

const int64_t *host_value(Arena *arena, Frame *frame, const Plan *plan, const Node *node) {
  if (node->op == OP_RESHAPE) return host_value(arena, frame, plan, node->in[0]);
  int64_t count = count_of(frame, node);
  if (node->op == OP_CONST)
    return widened(arena, node->attrs.constant.data->host, node->dtype, count);
  if (node->op == OP_ARG)
    return widened(arena, frame_input(frame, plan, input_index(plan, node))->memory.data,
                   node->dtype, count);
  int64_t *values = NEW(arena, int64_t, count);
  if (node->op == OP_HOST) {
    for (int64_t i = 0; i < count; i++) values[i] = sym_eval(node->elements[i], &frame->bindings);
    return values;
  }
  const Node *first = node->in[0], *last = node->in[node->count - 1];
  const int64_t *a = host_value(arena, frame, plan, first);
  const int64_t *b = last == first ? a : host_value(arena, frame, plan, last);
  int64_t a_count = count_of(frame, first), b_count = count_of(frame, last);
  for (int64_t i = 0; i < count; i++)
    values[i] = node->op == OP_REDUCE ? sum(a + i * (a_count / count), a_count / count, node->dtype)
                                      : scalar_apply(node->op, first->dtype, node->dtype,
                                                     a[i % a_count], b[i % b_count], 0);
  return values;
}
