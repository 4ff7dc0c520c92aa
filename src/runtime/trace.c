// The tracer's main loop.
#include "runtime/tracer.h"

static void begin_lowering(Tracer *t, const Instruction *instruction) {
  const OnnxNode *node = instruction->node;
  Lowering *l = &t->lowering;
  *l = (Lowering){
      .g = t->g, .node = node, .version = node->version, .variant = instruction->op->variant};
  l->communicator = t->context->code.model->communicator;
  l->claimed = instruction->kind != DO_NODE;
  l->restored_count = t->at.saved;
  for (int i = 0; i < l->restored_count; i++)
    l->restored[i] = slot_value(t, t->context->code.saved_slot + i).items[0];
}

static void trace_node(Tracer *t, const Instruction *instruction) {
  const OnnxNode *node = instruction->node;
  Lowering *l = &t->lowering;
  l->inputs = NEW(t->g->arena, Value, node->inputs.count);
  l->outputs = NEW(t->g->arena, Value, node->outputs.count);
  for (int i = 0; i < node->inputs.count; i++)
    l->inputs[i] = traced_value(t, node->inputs.items[i]);
  lower_with_caches(t, instruction->op);
  for (int i = 0; i < node->outputs.count; i++) {
    const OnnxValue *result = node->outputs.items[i];
    if (result && !l->outputs[i].kind && !result->type.is_optional)
      ir_refuse(t->g, "output %d is not implemented", i);
    set_value(t, result, l->outputs[i]);
  }
  go_to(t, t->at.instruction + 1);
  if (t->plan->timed_node && !t->regions) end_segment(t, t->at);
}

static void trace_instruction(void *context) {
  Tracer *t = context;
  const Instruction *instruction = &t->context->code.instructions.items[t->at.instruction];
  if (instruction->kind == DO_RETURN) {
    end_program(t, &instruction->body->outputs);
    return;
  }
  t->g->origin = instruction->node->label;
  if (traces_each_node(t->context->backend))
    t->plan->timed_node =
        t->plan->timed_node && t->regions ? t->plan->timed_node : instruction->node;
  begin_lowering(t, instruction);
  (instruction->kind == DO_NODE ? trace_node : trace_control)(t, instruction);
}

// The current lowering waits for a value from the device.
static void suspend(Tracer *t) {
  const Lowering *l = &t->lowering;
  for (int i = l->restored_count; i < l->saved_count; i++)
    set_slot(t, t->context->code.saved_slot + i, tensor_value(t->g, l->saved[i].node))->to_host =
        l->saved[i].on_host;
  t->plan->host_call = l->host_call;
  t->plan->host_call_label = l->node->label;
  end_segment(t, (Point){t->at.instruction, l->saved_count + l->host_call.outputs});
}

void trace_until(Tracer *t, int end) {
  while (!t->ended && t->at.instruction != end) {
    const OnnxNode *node = t->context->code.instructions.items[t->at.instruction].node;
    Node *token = t->g->token;
    Status status = arena_try(t->g->arena, trace_instruction, t);
    if (status && status->code == STATUS_STOP && !t->regions) {
      status_free(status);
      t->g->token = token;  // its effects happen when it starts over
      suspend(t);
    } else {
      arena_check(t->g->arena, node ? annotate(status, "%s", node->label) : status);
    }
  }
}

void plan_trace(Plan *plan, const PlanContext *context, const Slot *slots) {
  Tracer *t = NEW(&plan->arena, Tracer, 1);
  tracer_init(t, plan, context, slots);
  trace_until(t, -1);
}
