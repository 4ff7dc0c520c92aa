// How a lowering gets at values on the host, and stops its segment when they are on the device.
#include <assert.h>
#include <stdlib.h>

#include "ir/fold.h"
#include "onnx/lowering.h"

Status host_tensor_create(DType dtype, int rank, const int64_t *dims, HostTensor *out_tensor) {
  *out_tensor = (HostTensor){.dtype = dtype, .rank = rank};
  size_t count = 1;
  for (int i = 0; i < rank; i++) {
    out_tensor->dims[i] = dims[i];
    if (__builtin_mul_overflow(count, dims[i], &count)) return out_of_memory();
  }
  out_tensor->data = calloc(count ? count : 1, dtype_size(dtype));
  return out_tensor->data ? OK : out_of_memory();
}

static struct Saved *save(Lowering *l, Node *x, bool on_host) {
  assert(l->claimed && l->saved_count < MAX_SAVED);
  int place = l->saved_count++;
  l->saved[place] = (struct Saved){place < l->restored_count ? l->restored[place] : x, on_host};
  return &l->saved[place];
}

static _Noreturn void stop_segment(Lowering *l) {
  arena_raise(l->g->arena, fail(STATUS_STOP, "a value is needed from the device"));
}

Node *keep(Lowering *l, Node *x) { return save(l, x, false)->node; }

Node *read_node(Lowering *l, Node *x) {
  if (shape_count_now(&x->shape) > MAX_HOST_ELEMENTS)
    ir_refuse(l->g, "an operand of shape %s is past the limit of %d sizes or settings",
              shape_text(l->g, &x->shape), MAX_HOST_ELEMENTS);
  struct Saved *saved = save(l, x, true);
  Node *on_host = move_to_host(l->g, saved->node);
  if (!on_host) stop_segment(l);
  return saved->node = on_host;
}

void run_on_host(Lowering *l, HostCall call, Node **inputs, Node **out_outputs) {
  for (int i = 0; i < call.inputs; i++) save(l, inputs[i], !call.measure);
  assert(l->saved_count + call.outputs <= MAX_SAVED);
  if (l->saved_count + call.outputs > l->restored_count) {
    l->host_call = call;
    stop_segment(l);
  }
  for (int i = 0; i < call.outputs; i++) out_outputs[i] = keep(l, NULL);
}

static Syms read_as(Lowering *l, Node *x, DType dtype) {
  x = read_node(l, x);
  Syms syms = {(int)shape_count_now(&x->shape), host_elements(l->g, x)};
  for (int i = 0; x->dtype != dtype && i < syms.count; i++)
    syms.items[i] = sym_apply(l->g, OP_CAST, x->dtype, dtype, syms.items[i], NULL, NULL);
  return syms;
}

Syms read_syms(Lowering *l, Node *x) { return read_as(l, x, I64); }

Sym *read_sym(Lowering *l, Node *x) {
  if (shape_count_now(&x->shape) != 1)
    ir_fail(l->g, "an operand has shape %s in place of one element", shape_text(l->g, &x->shape));
  return read_syms(l, x).items[0];
}

Shape read_shape(Lowering *l, Node *x) {
  Syms syms = read_syms(l, x);
  Shape shape = {0};
  for (int i = 0; i < syms.count; i++) shape_push(l->g, &shape, syms.items[i]);
  return shape;
}

Ints read_ints(Lowering *l, Node *x) {
  Syms syms = read_syms(l, x);
  int64_t *items = NEW(l->g->arena, int64_t, syms.count);
  for (int i = 0; i < syms.count; i++) items[i] = guard_value(l->g, syms.items[i]);
  return (Ints){syms.count, items};
}

int64_t read_int(Lowering *l, Node *x) { return guard_value(l->g, read_sym(l, x)); }

const double *read_doubles(Lowering *l, Node *x, int *out_count) {
  Syms syms = read_as(l, x, F64);
  double *items = NEW(l->g->arena, double, syms.count);
  for (int i = 0; i < syms.count; i++)
    items[i] = scalar_as_double(guard_value(l->g, syms.items[i]));
  *out_count = syms.count;
  return items;
}

Ints axes_operand(Lowering *l, Ints attribute, int input_index) {
  return has_input(l, input_index) ? read_ints(l, input(l, input_index)) : attribute;
}

uint32_t axes_set(Graph *g, Ints axes, int rank) {
  if (rank > MAX_RANK) ir_refuse(g, "it needs a tensor of more than %d axes", MAX_RANK);
  uint32_t set = 0;
  for (int i = 0; i < axes.count; i++) {
    int axis = ir_axis(g, axes.items[i], rank);
    if (set & axis_bit(axis)) ir_fail(g, "axis %d is named twice", axis);
    set |= axis_bit(axis);
  }
  return set;
}
