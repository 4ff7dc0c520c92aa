// How values enter a segment, as arguments with symbolic sizes, and how they leave it.
#include "ir/fold.h"
#include "runtime/tracer.h"

// ---- Inputs

const Tensor *input_tensor(const Tracer *t, const PlanTensor *input) {
  return t->slots[input->slot].items[input->item->value];
}

static void describe_sizes(Tracer *t, const Tensor *tensor, PlanTensor *input) {
  for (int i = 0; i < tensor->rank; i++) {
    int64_t size = tensor->dims[i], key[] = {tensor->hints.dims[i], size};
    if (!key[0] || !size || size > MAX_DIMENSION) {
      shape_push(t->g, &input->shape, sym_int(t->g, size));
      continue;
    }
    void **known = map_slot(t->g->arena, &t->sizes, key, sizeof key);
    if (!*known) input->binds |= axis_bit(i);
    if (!*known) *known = sym_variable(t->g, size, 1, MAX_DIMENSION);
    shape_push(t->g, &input->shape, *known);
  }
}

static Node *read_elements(Tracer *t, PlanTensor *input, uint64_t constants) {
  Graph *g = t->g;
  const Tensor *tensor = input_tensor(t, input);
  for (int i = 0; i < tensor->rank; i++) guard_value(g, input->shape.dim[i]);
  if (!input->elements) {
    int64_t count = shape_count_now(&input->shape);
    bool ranged = !dtype_is_float(tensor->dtype) && tensor->dtype != U64;
    input->elements = NEW(g->arena, Sym *, count);
    for (int64_t i = 0; i < count; i++) {
      Scalar value = scalar_load(tensor->memory.data, tensor->dtype, i);
      input->elements[i] =
          i < 64 && constants >> i & 1
              ? sym_int(g, value)
              : sym_variable(g, value, ranged ? scalar_lowest(tensor->dtype) : INT64_MIN,
                             ranged ? scalar_highest(tensor->dtype) : INT64_MAX);
    }
  }
  return ir_host(g, tensor->dtype, input->shape, input->elements);
}

PlanTensor *traced_input(const Tracer *t, const Node *arg) {
  const int *index =
      arg->op == OP_ARG ? map_get(&t->tensors_by_arg, &arg->id, sizeof arg->id) : NULL;
  return index ? &t->plan->tensors.items[*index] : NULL;
}

static Node *arg_to_host(void *context, Node *arg, bool commit) {
  Tracer *t = context;
  PlanTensor *input = traced_input(t, arg);
  if (!input || input_tensor(t, input)->memory.on_device || dtype_bits(input->dtype) < 8)
    return NULL;
  return commit ? read_elements(t, input, 0) : arg;
}

static Node *enter_tensor(void *context, int slot, Sym *item) {
  Tracer *t = context;
  Graph *g = t->g;
  const Tensor *tensor = t->slots[slot].items[item->value];
  int index = t->plan->tensors.count;
  VEC_PUSH(g->arena, t->plan->tensors, {.slot = slot, .item = item, .dtype = tensor->dtype});
  PlanTensor *input = &t->plan->tensors.items[index];
  describe_sizes(t, tensor, input);
  if (!tensor->memory.bytes) return ir_host(g, dtype_carrier(tensor->dtype), input->shape, NULL);
  if (tensor->hints.symbolic) return read_elements(t, input, tensor->hints.constant_elements);

  int bits = dtype_bits(tensor->dtype);
  Shape shape = input->shape;
  if (bits < 8)
    shape = SHAPE(sym_ceil_div(g, shape_product(g, &shape, 0, shape.rank), sym_int(g, 8 / bits)));
  Node *arg = input->arg = ir_arg(g, bits < 8 ? U8 : tensor->dtype, shape);
  *map_slot(g->arena, &t->tensors_by_arg, &arg->id, sizeof arg->id) =
      arena_copy(g->arena, &index, sizeof index);
  return bits < 8 ? unpack_storage(g, arg, tensor->dtype, input->shape) : arg;
}

Binding *binding_of(const Tracer *t, int slot) { return map_get(&t->bindings, &slot, sizeof slot); }

static Binding *new_binding(Tracer *t, int slot, Binding binding) {
  Binding *copy = arena_copy(t->g->arena, &binding, sizeof binding);
  void **known = map_slot(t->g->arena, &t->bindings, &slot, sizeof slot);
  if (!*known) VEC_PUSH(t->g->arena, t->touched, slot);
  return *known = copy;
}

Value slot_value(Tracer *t, int slot) {
  const Binding *known = binding_of(t, slot);
  if (known) return known->value;
  Graph *g = t->g;
  Value value = {t->slots[slot].kind};
  if (value.kind == VALUE_TENSOR) value = tensor_value(g, enter_tensor(t, slot, sym_int(g, 0)));
  if (value.kind == VALUE_SEQUENCE) {
    HeldSequence held = {slot, sym_variable(g, t->slots[slot].count, 0, INT32_MAX), enter_tensor,
                         t};
    value.held = arena_copy(g->arena, &held, sizeof held);
  }
  VEC_PUSH(g->arena, t->plan->inputs, {.slot = slot, .kind = value.kind, .held = value.held});
  return new_binding(t, slot, (Binding){.value = value})->value;
}

Value traced_value(Tracer *t, const OnnxValue *value) {
  if (!value) return (Value){0};
  if (!value->is_constant) return slot_value(t, value->id);
  return tensor_value(t->g, weight_node(t->g, &t->context->weights, value));
}

Binding *set_slot(Tracer *t, int slot, Value value) {
  return new_binding(t, slot, (Binding){.value = value, .is_set = true});
}

void set_value(Tracer *t, const OnnxValue *target, Value value) {
  if (target) set_slot(t, target->id, value);
}

static Node *first_token(void *context) {
  Tracer *t = context;
  t->plan->uses_token = true;
  return slot_value(t, t->context->code.token_slot).items[0];
}

static bool backend_keeps(void *context, Node *node) {
  const Tracer *t = context;
  return t->context->backend->methods->keeps(t->context->backend, t->g, node);
}

void tracer_init(Tracer *t, Plan *plan, const PlanContext *context, const Slot *slots) {
  *t = (Tracer){
      .plan = plan, .g = &plan->graph, .context = context, .slots = slots, .at = plan->start};
  plan->graph.inputs = (struct GraphInputs){first_token, arg_to_host, backend_keeps, t};
}

// ---- Outputs

static Hints hints_for(const Node *node, const Binding *binding, int item) {
  const Value *before = binding->previous;
  const Node *previous = before && item < before->count ? before->items[item] : NULL;
  Hints hints = {.symbolic = node->op == OP_HOST};
  for (int i = 0; i < ir_rank(node); i++) {
    const Sym *dim = sym_resolve(node->shape.dim[i]);
    bool grows =
        previous && (ir_rank(previous) != ir_rank(node) || !sym_same(previous->shape.dim[i], dim));
    if (grows || !sym_is_constant(dim)) hints.dims[i] = (uint32_t)dim->id + 1;
    // A host tensor that grows would be traced again at each length.
    if (grows) hints.symbolic = false;
  }
  for (int i = 0;
       hints.symbolic && !binding->varies && i < min64(shape_count_now(&node->shape), 64); i++)
    hints.constant_elements |= (uint64_t)sym_is_constant(node->elements[i]) << i;
  return hints;
}

int add_result(Tracer *t, PlanResult result) {
  Plan *plan = t->plan;
  const PlanTensor *input = traced_input(t, result.node);
  if (result.node->op == OP_HOST) {
    result.source = FROM_HOST;
  } else if (result.output >= 0 && take_cache_output(t, result.node)) {
    result.source = FROM_CACHE;
  } else if (input && !result.to_host) {
    result.source = FROM_INPUT;
    result.index = (int)(input - plan->tensors.items);
  } else {
    result.index = plan->region.results.count;
    VEC_PUSH(t->g->arena, plan->region.results, result.node);
  }
  VEC_PUSH(t->g->arena, plan->results, result);
  return plan->results.count - 1;
}

// Slots that hold one node share one tensor, which is on the host if the first of them wants that.
static int shared_result(Tracer *t, const Binding *binding, int item) {
  Node *node = binding->value.items[item];
  int key[] = {node->id, binding->varies};
  void **known = map_slot(t->g->arena, &t->results_by_node, key, sizeof key);
  if (!*known) {
    int index =
        add_result(t, (PlanResult){node, node->dtype, node->shape, hints_for(node, binding, item),
                                   binding->to_host, .output = -1});
    *known = arena_copy(t->g->arena, &index, sizeof index);
  }
  return *(int *)*known;
}

static void leave_slot(Tracer *t, int slot) {
  const Binding *binding = binding_of(t, slot);
  PlanSlot output = {slot,
                     binding->value.kind,
                     binding->value.count,
                     NEW(t->g->arena, int, binding->value.count),
                     binding->stack,
                     binding->value.held};
  for (int i = 0; i < output.count; i++) output.results[i] = shared_result(t, binding, i);
  VEC_PUSH(t->g->arena, t->plan->outputs, output);
}

static void close_segment(Tracer *t) {
  if (t->regions) arena_raise(t->g->arena, fail(STATUS_STOP, "a region cannot end a segment"));
  Node *token = t->g->token;
  // A draw leaves nothing behind, so it need not be kept for its own sake.
  while (token && token->op == OP_AFTER && token->in[1]->op == OP_RANDOM) token = token->in[0];
  if (token && token->op != OP_ARG)
    add_result(t, (PlanResult){token, token->dtype, token->shape, .output = -1});
  t->ended = true;
}

void end_segment(Tracer *t, Point next) {
  close_segment(t);
  const Code *code = &t->context->code;
  t->plan->next = next;
  for (int to_host = 1; to_host >= 0; to_host--)
    FOR_EACH (slot, t->touched) {
      const Binding *binding = binding_of(t, *slot);
      if (binding->to_host != to_host) continue;
      bool is_saved = *slot >= code->saved_slot && *slot < code->saved_slot + next.saved;
      if (!is_saved && !code_is_live(code, *slot, next.instruction)) {
        VEC_PUSH(t->g->arena, t->plan->finished, *slot);
      } else if (binding->is_set) {
        leave_slot(t, *slot);
      }
    }
}

void end_program(Tracer *t, const OnnxValues *outputs) {
  close_segment(t);
  t->plan->returns = true;
  for (int i = 0; i < outputs->count; i++) {
    const OnnxValue *declared = outputs->items[i];
    Value value = traced_value(t, declared);
    DType dtype = declared->type.dtype;
    if (value.kind != VALUE_TENSOR || value.items[0]->dtype != dtype_carrier(dtype))
      ir_fail(t->g, "output '%s' is no tensor of %s", declared->name, dtype_name(dtype));
    Node *node = value.items[0];
    add_result(t, (PlanResult){dtype_bits(dtype) < 8 ? pack_storage(t->g, node, dtype) : node,
                               dtype, node->shape, .to_host = true, .output = i});
  }
  add_cache_results(t);
}
