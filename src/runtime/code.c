#include "runtime/code.h"

typedef struct {
  Code *code;
  Arena *arena;
} Assembler;

static int here(const Assembler *a) { return a->code->instructions.count; }

static int emit(Assembler *a, Instruction instruction) {
  VEC_PUSH(a->arena, a->code->instructions, instruction);
  return here(a) - 1;
}

static int new_slots(Assembler *a, int count) {
  for (int i = 0; i < count; i++) VEC_PUSH(a->arena, a->code->lives, {-1, -1});
  return a->code->lives.count - count;
}

// These two concern the instruction that is emitted next.
static void uses(Assembler *a, const OnnxValues *values) {
  FOR_EACH (value, *values)
    if (*value) a->code->lives.items[(*value)->id].last_used = here(a);
}

static void sets(Assembler *a, const OnnxValues *values) {
  FOR_EACH (value, *values)
    if (*value) a->code->lives.items[(*value)->id].set = here(a);
}

static void assemble(Assembler *a, const OnnxGraph *graph);

static int assemble_side(Assembler *a, Instruction instruction, const char *name) {
  instruction.kind = DO_MERGE;
  instruction.body = onnx_attr(instruction.node, name)->graph;
  assemble(a, instruction.body);
  uses(a, &instruction.body->outputs);
  return emit(a, instruction);
}

static void assemble_branch(Assembler *a, Instruction instruction) {
  instruction.kind = DO_BRANCH;
  int branch = emit(a, instruction), then_end = assemble_side(a, instruction, "then_branch");
  int else_end = assemble_side(a, instruction, "else_branch");
  Instruction *all = a->code->instructions.items;
  all[branch].target = then_end + 1;
  all[then_end].target = all[else_end].target = here(a);
}

static void assemble_loop(Assembler *a, Instruction instruction) {
  const OnnxGraph *body = instruction.body = onnx_attr(instruction.node, "body")->graph;
  int slots = LOOP_VALUES + instruction.node->outputs.count;
  instruction.slot = new_slots(a, slots);
  instruction.kind = DO_LOOP_ENTER;
  int enter = emit(a, instruction);
  sets(a, &body->inputs);
  instruction.kind = DO_LOOP_TEST;
  instruction.target = emit(a, instruction);
  assemble(a, body);
  uses(a, &body->outputs);
  instruction.kind = DO_LOOP_NEXT;
  emit(a, instruction);
  // Every trip needs these again.
  uses(a, &instruction.node->inputs);
  uses(a, &instruction.node->captures);
  sets(a, &instruction.node->outputs);
  instruction.kind = DO_LOOP_EXIT;
  int exit = emit(a, instruction);
  for (int i = 0; i < slots; i++) a->code->lives.items[instruction.slot + i] = (Life){enter, exit};
  a->code->instructions.items[enter].target = a->code->instructions.items[enter + 1].target = exit;
}

static void assemble(Assembler *a, const OnnxGraph *graph) {
  FOR_EACH (node, graph->nodes) {
    Instruction instruction = {.kind = DO_NODE, .node = node, .op = onnx_find_op(node)};
    if (!instruction.op)
      arena_raise(a->arena, fail(STATUS_INTERNAL, "%s was not claimed", node->label));
    uses(a, &node->inputs);
    sets(a, &node->outputs);
    if (instruction.op->flags & IS_BRANCH) {
      assemble_branch(a, instruction);
    } else if (instruction.op->flags & IS_LOOP) {
      assemble_loop(a, instruction);
    } else {
      emit(a, instruction);
    }
  }
}

void code_init(Code *code, Arena *arena, const OnnxModel *model) {
  Assembler a = {code, arena};
  code->model = model;
  new_slots(&a, model->values.count);
  code->saved_slot = new_slots(&a, MAX_SAVED);
  code->token_slot = new_slots(&a, 1);
  assemble(&a, &model->graph);
  uses(&a, &model->graph.outputs);
  code->lives.items[code->token_slot].last_used = here(&a);
  emit(&a, (Instruction){.kind = DO_RETURN, .body = &model->graph});
}
