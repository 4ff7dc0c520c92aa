#include "runtime/loop_forms.h"

#include <inttypes.h>

#include "onnx/indexing.h"
#include "onnx/sequences.h"

Node *tensor_in(Tracer *t, Value value) {
  if (value.kind != VALUE_TENSOR)
    ir_fail(t->g, "a sequence or an empty optional stands for a tensor");
  return value.items[0];
}

Node *traced_tensor(Tracer *t, const OnnxValue *value) {
  return tensor_in(t, traced_value(t, value));
}

static const OnnxValue *node_input(const Instruction *loop, int index) {
  return onnx_value(&loop->node->inputs, index);
}

static void set_body_tensor(Tracer *t, const Instruction *loop, int index, Node *node) {
  set_value(t, loop->body->inputs.items[index], tensor_value(t->g, node));
}

static void take_initial(Tracer *t, const Instruction *loop, int first, Value *values) {
  for (int i = 0; i < carried_count(loop); i++)
    values[i] = traced_value(t, node_input(loop, first + i));
}

static void pass_carried(Tracer *t, const Instruction *loop, int first, const Value *values) {
  for (int i = 0; i < carried_count(loop); i++)
    set_value(t, loop->body->inputs.items[first + i], values[i]);
}

static void take_results(Tracer *t, const Instruction *loop, int first, Value *values) {
  for (int i = 0; i < loop->node->outputs.count; i++)
    values[i] = traced_value(t, loop->body->outputs.items[first + i]);
}

static Node *always(Tracer *t) { return ir_int(t->g, BOOL, 1); }

// ---- Loop: (trips, condition, carried..). Its body takes (index, condition, carried..), and gives
// (condition, carried.., rows..).

static Sym *start_loop(Tracer *t, const Instruction *loop, Value *values) {
  const OnnxValue *limit = node_input(loop, 0), *condition = node_input(loop, 1);
  Sym *trips = limit ? read_sym(&t->lowering, traced_tensor(t, limit)) : sym_int(t->g, INT64_MAX);
  bool starts = !condition || guard(t->g, read_sym(&t->lowering, traced_tensor(t, condition)));
  take_initial(t, loop, 2, values);
  return starts ? trips : sym_int(t->g, 0);
}

static void begin_loop_trip(Tracer *t, const Instruction *loop, Node *index, const Value *values) {
  Node *scalars[] = {index, always(t)};
  for (int i = 0; i < 2; i++) {
    bool is_vector = loop->body->inputs.items[i]->type.rank == 1;
    set_body_tensor(t, loop, i, ir_with_rank(t->g, scalars[i], is_vector));
  }
  pass_carried(t, loop, 2, values);
}

static Node *end_loop_trip(Tracer *t, const Instruction *loop, Node *index, Value *values) {
  (void)index;
  take_results(t, loop, 1, values);
  return ir_reshape(t->g, traced_tensor(t, loop->body->outputs.items[0]), SCALAR_SHAPE);
}

static Node *as_stacked(Tracer *t, const Instruction *loop, int number, Node *rows) {
  (void)t, (void)loop, (void)number;
  return rows;
}

// ---- Scan: (carried.., scanned..), which its body takes a row at a time.

// An entry of a list of axes or directions. The claim has checked its length.
static int64_t setting(const Instruction *loop, const char *name, int index) {
  const OnnxAttr *attr = onnx_attr(loop->node, name);
  return attr && attr->count ? attr->ints[index] : 0;
}

static int scanned_count(const Instruction *loop) {
  return loop->body->inputs.count - carried_count(loop);
}

static Node *scanned(Tracer *t, const Instruction *loop, int number) {
  return traced_tensor(t,
                       node_input(loop, loop->node->inputs.count - scanned_count(loop) + number));
}

// With no trip the body is still traced, for the shapes of its rows; it then sees zeros.
static Node *row_at(Graph *g, Node *x, Node *index, int64_t axis) {
  if (sym_is(ir_dim(g, x, axis), 0)) x = ir_pad(g, x, axis, sym_int(g, 0), sym_int(g, 1), NULL);
  return ir_gather(g, x, index, axis);
}

static void require_same(Graph *g, const char *what, Sym *a, Sym *b) {
  if (!guard_equal(g, a, b))
    ir_fail(g, "the inputs differ in %s: %" PRId64 " and %" PRId64, what, a->value, b->value);
}

static Sym *scan_length(Tracer *t, const Instruction *loop, int number) {
  return ir_dim(t->g, scanned(t, loop, number), setting(loop, "scan_input_axes", number));
}

static Sym *start_scan(Tracer *t, const Instruction *loop, Value *values) {
  take_initial(t, loop, 0, values);
  for (int i = 1; i < scanned_count(loop); i++)
    require_same(t->g, "length", scan_length(t, loop, 0), scan_length(t, loop, i));
  return scan_length(t, loop, 0);
}

static void begin_scan_trip(Tracer *t, const Instruction *loop, Node *index, const Value *values) {
  Graph *g = t->g;
  pass_carried(t, loop, 0, values);
  for (int i = 0; i < scanned_count(loop); i++) {
    Node *last = ir_sym(g, I64, sym_plus(g, scan_length(t, loop, i), -1));
    Node *at = setting(loop, "scan_input_directions", i) ? ir_sub(g, last, index) : index;
    set_body_tensor(t, loop, carried_count(loop) + i,
                    row_at(g, scanned(t, loop, i), at, setting(loop, "scan_input_axes", i)));
  }
}

static Node *end_scan_trip(Tracer *t, const Instruction *loop, Node *index, Value *values) {
  (void)index;
  take_results(t, loop, 0, values);
  return always(t);
}

static Node *arrange_scan(Tracer *t, const Instruction *loop, int number, Node *rows) {
  if (setting(loop, "scan_output_directions", number)) rows = ir_flip(t->g, rows, 0);
  return ir_move_axis(t->g, rows, 0, setting(loop, "scan_output_axes", number));
}

// ---- Scan before version 9: (lengths, carried.., scanned..), all with a leading batch axis. It
// makes one trip for each step of each entry; LOOP_TABLE lists their places in [batch, step].

static Sym *batch_dim(Tracer *t, const Instruction *loop, int axis) {
  return ir_dim(t->g, scanned(t, loop, 0), axis);
}

static Node *entry_lengths(Tracer *t, const Instruction *loop) {
  Graph *g = t->g;
  Shape batch = SHAPE(batch_dim(t, loop, 0));
  Sym *steps = batch_dim(t, loop, 1);
  if (!node_input(loop, 0)) return ir_broadcast(g, ir_sym(g, I64, steps), batch);
  return checked_lengths(g, traced_tensor(t, node_input(loop, 0)), batch.dim[0], steps);
}

static Sym *start_batched(Tracer *t, const Instruction *loop, Value *values) {
  Graph *g = t->g;
  Sym *batch = batch_dim(t, loop, 0), *steps = batch_dim(t, loop, 1);
  for (int i = 1; i < loop->node->inputs.count; i++)
    require_same(g, "batch size", batch, ir_dim(g, traced_tensor(t, node_input(loop, i)), 0));
  for (int i = 1; i < scanned_count(loop); i++)
    require_same(g, "length", steps, ir_dim(g, scanned(t, loop, i), 1));
  Node *places = ir_iota(g, I64, sym_mul(g, batch, steps));
  if (node_input(loop, 0)) {
    Node *lengths = ir_unsqueeze(g, entry_lengths(t, loop), 1);
    places = true_positions(&t->lowering, ir_binary(g, OP_LT, ir_iota(g, I64, steps), lengths));
  }
  set_slot(t, loop->slot + LOOP_TABLE, tensor_value(g, places));
  take_initial(t, loop, 1, values);
  return ir_size(g, places);
}

static Node *trip_places(Tracer *t, const Instruction *loop) {
  return tensor_in(t, slot_value(t, loop->slot + LOOP_TABLE));
}

// With OP_DIV the trip's entry of the batch, and with OP_REM its step.
static Node *trip_coordinate(Tracer *t, const Instruction *loop, Node *index, Op op) {
  return ir_binary(t->g, op, row_at(t->g, trip_places(t, loop), index, 0),
                   ir_sym(t->g, I64, batch_dim(t, loop, 1)));
}

static void begin_batched_trip(Tracer *t, const Instruction *loop, Node *index,
                               const Value *values) {
  Graph *g = t->g;
  Node *entry = trip_coordinate(t, loop, index, OP_DIV);
  Node *step = trip_coordinate(t, loop, index, OP_REM);
  Node *last = ir_with(g, OP_SUB, row_at(g, entry_lengths(t, loop), entry, 0), 1);
  Node *first_row = ir_mul(g, entry, ir_sym(g, I64, batch_dim(t, loop, 1)));
  for (int i = 0; i < carried_count(loop); i++)
    set_body_tensor(t, loop, i, row_at(g, tensor_in(t, values[i]), entry, 0));
  for (int i = 0; i < scanned_count(loop); i++) {
    Node *row = ir_add(g, first_row, setting(loop, "directions", i) ? ir_sub(g, last, step) : step);
    set_body_tensor(t, loop, carried_count(loop) + i,
                    row_at(g, ir_flatten(g, scanned(t, loop, i), 0, 2), row, 0));
  }
}

static Node *end_batched_trip(Tracer *t, const Instruction *loop, Node *index, Value *values) {
  Graph *g = t->g;
  Node *entry = ir_unsqueeze(g, trip_coordinate(t, loop, index, OP_DIV), 0);
  for (int i = 0; i < loop->node->outputs.count; i++) {
    Node *result = traced_tensor(t, loop->body->outputs.items[i]);
    if (i < carried_count(loop))
      result = ir_scatter(g, SCATTER_REPLACE, tensor_in(t, values[i]), entry,
                          ir_unsqueeze(g, result, 0));
    values[i] = tensor_value(g, result);
  }
  return always(t);
}

static Node *arrange_batched(Tracer *t, const Instruction *loop, int number, Node *rows) {
  (void)number;
  Graph *g = t->g;
  Shape shape = SHAPE(batch_dim(t, loop, 0), batch_dim(t, loop, 1));
  shape_extend(g, &shape, &rows->shape, 1, ir_rank(rows));
  if (node_input(loop, 0)) {
    Node *zeros = ir_flatten(g, ir_full(g, rows->dtype, shape, 0), 0, 2);
    rows = ir_scatter(g, SCATTER_REPLACE, zeros, trip_places(t, loop), rows);
  }
  return ir_reshape(g, rows, shape);
}

// ---- SequenceMap: it carries the sequences that it builds.

static Sym *start_map(Tracer *t, const Instruction *loop, Value *values) {
  Graph *g = t->g;
  Value first = traced_value(t, node_input(loop, 0));
  if (first.kind != VALUE_SEQUENCE) ir_fail(g, "input 0 is no sequence");
  for (int i = 1; i < loop->node->inputs.count; i++) {
    Value other = traced_value(t, node_input(loop, i));
    if (other.kind == VALUE_SEQUENCE)
      require_same(g, "length", sequence_length(g, first), sequence_length(g, other));
  }
  for (int i = 0; i < carried_count(loop); i++) values[i] = (Value){VALUE_SEQUENCE};
  return sequence_length(g, first);
}

static void begin_map_trip(Tracer *t, const Instruction *loop, Node *index, const Value *values) {
  (void)values;
  Sym *position = read_sym(&t->lowering, index);
  for (int i = 0; i < loop->node->inputs.count; i++) {
    Value value = traced_value(t, node_input(loop, i));
    bool is_mapped = value.kind == VALUE_SEQUENCE;
    set_body_tensor(t, loop, i,
                    is_mapped ? sequence_at(t->g, value, position) : tensor_in(t, value));
  }
}

static Node *end_map_trip(Tracer *t, const Instruction *loop, Node *index, Value *values) {
  (void)index;
  for (int i = 0; i < carried_count(loop); i++)
    values[i] = sequence_append(t->g, values[i], traced_tensor(t, loop->body->outputs.items[i]));
  return always(t);
}

const LoopForm *loop_form(const Instruction *loop) {
  static const LoopForm forms[] = {
      [FORM_LOOP] = {start_loop, begin_loop_trip, end_loop_trip, as_stacked},
      [FORM_SCAN] = {start_scan, begin_scan_trip, end_scan_trip, arrange_scan},
      [FORM_BATCHED_SCAN] = {start_batched, begin_batched_trip, end_batched_trip, arrange_batched},
      [FORM_SEQUENCE_MAP] = {start_map, begin_map_trip, end_map_trip, as_stacked}};
  return &forms[loop->op->variant];
}
