// Follows branches and loops; loop_forms.c has what is particular to each operator that loops.
//
// A branch is followed, so its condition becomes a guard. A loop whose trips are counted beforehand
// and whose values keep their shapes becomes one OP_LOOP. Any other goes round on the host, with a
// segment or more for each trip.
#include "runtime/loop_forms.h"

static void trace_branch(Tracer *t, const Instruction *branch) {
  Sym *condition = read_sym(&t->lowering, traced_tensor(t, onnx_value(&branch->node->inputs, 0)));
  go_to(t, guard(t->g, condition) ? t->at.instruction + 1 : branch->target);
}

static void trace_merge(Tracer *t, const Instruction *merge) {
  for (int i = 0; i < merge->node->outputs.count; i++)
    set_value(t, merge->node->outputs.items[i], traced_value(t, merge->body->outputs.items[i]));
  go_to(t, merge->target);
}

static int value_count(const Instruction *loop) { return loop->node->outputs.count; }

static void set_loop_outputs(Tracer *t, const Instruction *loop, const Value *values) {
  for (int i = 0; i < value_count(loop); i++) {
    int stacked = i - carried_count(loop);
    Value value = values[i];
    if (stacked >= 0)
      value = tensor_value(t->g, loop_form(loop)->arrange(t, loop, stacked, tensor_in(t, value)));
    set_value(t, loop->node->outputs.items[i], value);
  }
}

// ---- As one OP_LOOP

typedef struct {
  Tracer *t;
  const Instruction *loop;
  Sym *trips;
  const Value *initial;
} Counted;

static Value *as_values(Graph *g, Node *const *nodes, int count, int room) {
  Value *values = NEW(g->arena, Value, room);
  for (int i = 0; i < count; i++) values[i] = tensor_value(g, nodes[i]);
  return values;
}

static void trace_counted_trip(Graph *g, void *context, Node *index, Node **nodes) {
  const Counted *counted = context;
  Tracer *t = counted->t;
  const Instruction *loop = counted->loop;
  Node *token = g->token;
  Value *values = as_values(g, nodes, carried_count(loop), value_count(loop));
  loop_form(loop)->begin_trip(t, loop, index, values);
  go_to(t, t->at.instruction + 2);
  trace_until(t, loop->target - 1);
  g->origin = loop->node->label;
  if (!ir_is_number(loop_form(loop)->end_trip(t, loop, index, values), 1) || g->token != token)
    arena_raise(g->arena, fail(STATUS_STOP, "not a counted loop"));
  for (int i = 0; i < value_count(loop); i++) nodes[i] = tensor_in(t, values[i]);
}

static void trace_counted_loop(void *context) {
  Counted *counted = context;
  Tracer *t = counted->t;
  const Instruction *loop = counted->loop;
  int carried = carried_count(loop), count = value_count(loop);
  Node **nodes = NEW(t->g->arena, Node *, count);
  for (int i = 0; i < carried; i++) nodes[i] = tensor_in(t, counted->initial[i]);
  ir_loop(t->g, counted->trips, nodes, carried, count - carried, trace_counted_trip, counted);
  set_loop_outputs(t, loop, as_values(t->g, nodes, count, count));
}

// Whatever goes wrong here, going round on the host either copes with it or reports it properly.
static bool try_counted_loop(Counted counted) {
  Tracer *t = counted.t;
  Point at = t->at;
  Node *token = t->g->token;
  t->regions++;
  Status status = arena_try(t->g->arena, trace_counted_loop, &counted);
  t->regions--;
  t->g->token = token;
  t->g->origin = counted.loop->node->label;
  t->at = status ? at : (Point){counted.loop->target + 1, 0};
  bool traced = !status;
  status_free(status);
  return traced;
}

// ---- Round the host

static void set_state(Tracer *t, const Instruction *loop, Sym *index, Node *condition,
                      const Value *values, const Value *previous) {
  set_slot(t, loop->slot + LOOP_INDEX, tensor_value(t->g, ir_sym(t->g, I64, index)))->varies = true;
  Binding *going = set_slot(t, loop->slot + LOOP_CONDITION, tensor_value(t->g, condition));
  going->to_host = going->varies = true;
  for (int i = 0; i < carried_count(loop); i++) {
    Binding *binding = set_slot(t, loop->slot + LOOP_VALUES + i, values[i]);
    binding->varies = true;
    binding->previous = previous ? &previous[i] : NULL;
  }
}

static Node *state(Tracer *t, const Instruction *loop, int which) {
  return tensor_in(t, slot_value(t, loop->slot + which));
}

// The carried values, with room for the rows.
static Value *carried_values(Tracer *t, const Instruction *loop) {
  Value *values = NEW(t->g->arena, Value, value_count(loop));
  for (int i = 0; i < carried_count(loop); i++)
    values[i] = slot_value(t, loop->slot + LOOP_VALUES + i);
  return values;
}

static void trace_loop_enter(Tracer *t, const Instruction *loop) {
  Graph *g = t->g;
  Value *values = NEW(g->arena, Value, value_count(loop));
  Sym *trips = loop_form(loop)->start(t, loop, values);
  if (guard_less(g, trips, sym_int(g, MAX_DIMENSION)) &&
      try_counted_loop((Counted){t, loop, trips, values}))
    return;
  set_slot(t, loop->slot + LOOP_TRIPS, tensor_value(g, ir_sym(g, I64, trips)));
  for (int i = carried_count(loop); i < value_count(loop); i++)
    set_slot(t, loop->slot + LOOP_VALUES + i, (Value){0});
  set_state(t, loop, sym_int(g, 0), ir_int(g, BOOL, 1), values, NULL);
  end_segment(t, (Point){t->at.instruction + 1, 0});
}

static void trace_loop_test(Tracer *t, const Instruction *loop) {
  Node *index = state(t, loop, LOOP_INDEX);
  Sym *condition = read_sym(&t->lowering, state(t, loop, LOOP_CONDITION));
  bool goes_on = guard_less(t->g, index->elements[0], state(t, loop, LOOP_TRIPS)->elements[0]) &&
                 guard(t->g, condition);
  if (goes_on) loop_form(loop)->begin_trip(t, loop, index, carried_values(t, loop));
  go_to(t, goes_on ? t->at.instruction + 1 : loop->target);
}

static void trace_loop_next(Tracer *t, const Instruction *loop) {
  Graph *g = t->g;
  Value *previous = carried_values(t, loop), *values = carried_values(t, loop);
  Node *index = state(t, loop, LOOP_INDEX);
  Node *condition = loop_form(loop)->end_trip(t, loop, index, values);
  for (int i = carried_count(loop); i < value_count(loop); i++)
    set_slot(t, loop->slot + LOOP_VALUES + i, tensor_value(g, tensor_in(t, values[i])))->stack =
        loop->node->label;
  set_state(t, loop, sym_plus(g, index->elements[0], 1), condition, values, previous);
  end_segment(t, (Point){loop->target, 0});
}

// With no trip, only the body's declaration tells the shape of a row.
static Node *empty_stack(Graph *g, const OnnxType *row) {
  Shape shape = SHAPE(sym_int(g, 0));
  for (int i = 0; i < row->rank; i++) shape_push(g, &shape, sym_int(g, max64(row->dims[i], 0)));
  return ir_host(g, dtype_carrier(row->dtype), shape, NULL);
}

static void trace_loop_exit(Tracer *t, const Instruction *loop) {
  Value *values = carried_values(t, loop);
  OnnxValue *const *rows =
      loop->body->outputs.items + loop->body->outputs.count - value_count(loop);
  for (int i = carried_count(loop); i < value_count(loop); i++) {
    values[i] = slot_value(t, loop->slot + LOOP_VALUES + i);
    if (!values[i].kind) values[i] = tensor_value(t->g, empty_stack(t->g, &rows[i]->type));
  }
  set_loop_outputs(t, loop, values);
  go_to(t, t->at.instruction + 1);
}

void trace_control(Tracer *t, const Instruction *instruction) {
  static void (*const tracers[])(Tracer *, const Instruction *) = {
      [DO_BRANCH] = trace_branch,         [DO_MERGE] = trace_merge,
      [DO_LOOP_ENTER] = trace_loop_enter, [DO_LOOP_TEST] = trace_loop_test,
      [DO_LOOP_NEXT] = trace_loop_next,   [DO_LOOP_EXIT] = trace_loop_exit};
  tracers[instruction->kind](t, instruction);
}
