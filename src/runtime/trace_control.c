// If and Loop.
//
// A branch is followed, so its condition becomes a guard. A loop whose trips are counted beforehand
// and whose values keep their shapes becomes one OP_LOOP. Any other goes round on the host, with a
// segment or more for each trip.
#include "runtime/tracer.h"

// The body of a Loop takes (index, condition, carried..) and gives (condition, carried..,
// stacked..).
enum { BODY_INDEX, BODY_CONDITION, BODY_CARRIED };

static int carried_count(const Instruction *loop) {
  return loop->body->inputs.count - BODY_CARRIED;
}
static int stacked_count(const Instruction *loop) {
  return loop->body->outputs.count - 1 - carried_count(loop);
}

static Node *tensor_in(Tracer *t, Value value) {
  if (value.kind != VALUE_TENSOR)
    ir_fail(t->g, "a sequence or an empty optional stands for a tensor");
  return value.items[0];
}

static Node *traced_tensor(Tracer *t, const OnnxValue *value) {
  return tensor_in(t, traced_value(t, value));
}

static void trace_branch(Tracer *t, const Instruction *branch) {
  Sym *condition = read_sym(&t->lowering, traced_tensor(t, onnx_value(&branch->node->inputs, 0)));
  go_to(t, guard(t->g, condition) ? t->at.instruction + 1 : branch->target);
}

static void trace_merge(Tracer *t, const Instruction *merge) {
  for (int i = 0; i < merge->node->outputs.count; i++)
    set_value(t, merge->node->outputs.items[i], traced_value(t, merge->body->outputs.items[i]));
  go_to(t, merge->target);
}

// The index and the condition are scalars, or vectors of one element if the body declares that.
static Binding *set_scalar_input(Tracer *t, const Instruction *loop, int index, Node *scalar) {
  const OnnxValue *input = loop->body->inputs.items[index];
  Shape shape = input->type.rank == 1 ? SHAPE(sym_int(t->g, 1)) : SCALAR_SHAPE;
  return set_slot(t, input->id, tensor_value(t->g, ir_reshape(t->g, scalar, shape)));
}

typedef struct {
  Tracer *t;
  const Instruction *loop;
  Sym *trips;
} Counted;

static _Noreturn void not_counted(Tracer *t) {
  arena_raise(t->g->arena, fail(STATUS_STOP, "not a counted loop"));
}

static void trace_counted_trip(Graph *g, void *context, Node *index, Node **values) {
  const Counted *counted = context;
  Tracer *t = counted->t;
  const OnnxGraph *body = counted->loop->body;
  Node *token = g->token;
  set_scalar_input(t, counted->loop, BODY_INDEX, index);
  set_scalar_input(t, counted->loop, BODY_CONDITION, ir_int(g, BOOL, 1));
  for (int i = 0; i < carried_count(counted->loop); i++)
    set_value(t, body->inputs.items[BODY_CARRIED + i], tensor_value(g, values[i]));
  go_to(t, t->at.instruction + 2);
  trace_until(t, counted->loop->target - 1);
  if (g->token != token || !ir_is_number(traced_tensor(t, body->outputs.items[0]), 1))
    not_counted(t);
  for (int i = 1; i < body->outputs.count; i++)
    values[i - 1] = traced_tensor(t, body->outputs.items[i]);
}

static void trace_counted_loop(void *context) {
  Counted *counted = context;
  Tracer *t = counted->t;
  const Instruction *loop = counted->loop;
  Node **values = NEW(t->g->arena, Node *, loop->node->outputs.count);
  for (int i = 0; i < carried_count(loop); i++)
    values[i] = traced_tensor(t, loop->node->inputs.items[BODY_CARRIED + i]);
  ir_loop(t->g, counted->trips, values, carried_count(loop), stacked_count(loop),
          trace_counted_trip, counted);
  for (int i = 0; i < loop->node->outputs.count; i++)
    set_value(t, loop->node->outputs.items[i], tensor_value(t->g, values[i]));
}

// Whatever goes wrong here, going round on the host either copes with it or reports it properly.
static bool try_counted_loop(Tracer *t, const Instruction *loop, Sym *trips) {
  Point at = t->at;
  Node *token = t->g->token;
  t->regions++;
  Status status = arena_try(t->g->arena, trace_counted_loop, &(Counted){t, loop, trips});
  t->regions--;
  t->g->token = token;
  t->g->origin = loop->node->label;
  t->at = status ? at : (Point){loop->target + 1, 0};
  bool counted = !status;
  status_free(status);
  return counted;
}

static void start_trip(Tracer *t, const Instruction *loop, Sym *index, Node *condition,
                       const Value *carried, const Value *previous) {
  set_slot(t, loop->slot + LOOP_INDEX, tensor_value(t->g, ir_sym(t->g, I64, index)))->varies = true;
  set_value(t, loop->body->inputs.items[BODY_INDEX], (Value){0});  // each trip sets it afresh
  Binding *going = set_scalar_input(t, loop, BODY_CONDITION, condition);
  going->to_host = going->varies = true;
  for (int i = 0; i < carried_count(loop); i++) {
    Binding *binding = set_slot(t, loop->body->inputs.items[BODY_CARRIED + i]->id, carried[i]);
    binding->varies = true;
    binding->previous = previous ? &previous[i] : NULL;
  }
}

static Value *traced_values(Tracer *t, OnnxValue *const *values, int count) {
  Value *traced = NEW(t->g->arena, Value, count);
  for (int i = 0; i < count; i++) traced[i] = traced_value(t, values[i]);
  return traced;
}

static void trace_loop_enter(Tracer *t, const Instruction *loop) {
  Graph *g = t->g;
  const OnnxValue *limit = onnx_value(&loop->node->inputs, 0),
                  *start = onnx_value(&loop->node->inputs, 1);
  Sym *trips = limit ? read_sym(&t->lowering, traced_tensor(t, limit)) : sym_int(g, INT64_MAX);
  Node *condition = start ? traced_tensor(t, start) : ir_int(g, BOOL, 1);
  if (ir_is_number(condition, 1) && guard_less(g, trips, sym_int(g, MAX_DIMENSION)) &&
      try_counted_loop(t, loop, trips))
    return;
  set_slot(t, loop->slot + LOOP_TRIPS, tensor_value(g, ir_sym(g, I64, trips)));
  for (int i = 0; i < stacked_count(loop); i++)
    set_slot(t, loop->slot + LOOP_STACKS + i, (Value){0});
  start_trip(t, loop, sym_int(g, 0), condition,
             traced_values(t, loop->node->inputs.items + BODY_CARRIED, carried_count(loop)), NULL);
  end_segment(t, (Point){t->at.instruction + 1, 0});
}

static Sym *loop_number(Tracer *t, const Instruction *loop, int which) {
  return tensor_in(t, slot_value(t, loop->slot + which))->elements[0];
}

static void trace_loop_test(Tracer *t, const Instruction *loop) {
  Sym *index = loop_number(t, loop, LOOP_INDEX);
  Sym *condition =
      read_sym(&t->lowering, traced_tensor(t, loop->body->inputs.items[BODY_CONDITION]));
  bool goes_on =
      guard_less(t->g, index, loop_number(t, loop, LOOP_TRIPS)) && guard(t->g, condition);
  set_scalar_input(t, loop, BODY_INDEX, ir_sym(t->g, I64, index));
  set_scalar_input(t, loop, BODY_CONDITION, ir_int(t->g, BOOL, 1));
  go_to(t, goes_on ? t->at.instruction + 1 : loop->target);
}

static void trace_loop_next(Tracer *t, const Instruction *loop) {
  const OnnxGraph *body = loop->body;
  int carried = carried_count(loop);
  Value *previous = traced_values(t, body->inputs.items + BODY_CARRIED, carried);
  Value *results = traced_values(t, body->outputs.items, body->outputs.count);
  for (int i = 0; i < stacked_count(loop); i++)
    set_slot(t, loop->slot + LOOP_STACKS + i,
             tensor_value(t->g, tensor_in(t, results[1 + carried + i])))
        ->stack = loop->node->label;
  start_trip(t, loop, sym_plus(t->g, loop_number(t, loop, LOOP_INDEX), 1), tensor_in(t, results[0]),
             results + 1, previous);
  end_segment(t, (Point){loop->target, 0});
}

// With no trip, only the body's declaration tells the shape of a row.
static Node *empty_stack(Graph *g, const OnnxType *row) {
  Shape shape = SHAPE(sym_int(g, 0));
  for (int i = 0; i < row->rank; i++) shape_push(g, &shape, sym_int(g, max64(row->dims[i], 0)));
  return ir_host(g, dtype_carrier(row->dtype), shape, NULL);
}

static void trace_loop_exit(Tracer *t, const Instruction *loop) {
  int carried = carried_count(loop);
  for (int i = 0; i < loop->node->outputs.count; i++) {
    Value value = i < carried ? traced_value(t, loop->body->inputs.items[BODY_CARRIED + i])
                              : slot_value(t, loop->slot + LOOP_STACKS + i - carried);
    if (i >= carried && !value.kind)
      value = tensor_value(t->g, empty_stack(t->g, &loop->body->outputs.items[1 + i]->type));
    set_value(t, loop->node->outputs.items[i], value);
  }
  go_to(t, t->at.instruction + 1);
}

void trace_control(Tracer *t, const Instruction *instruction) {
  static void (*const tracers[])(Tracer *, const Instruction *) = {
      [DO_BRANCH] = trace_branch,         [DO_MERGE] = trace_merge,
      [DO_LOOP_ENTER] = trace_loop_enter, [DO_LOOP_TEST] = trace_loop_test,
      [DO_LOOP_NEXT] = trace_loop_next,   [DO_LOOP_EXIT] = trace_loop_exit};
  tracers[instruction->kind](t, instruction);
}
