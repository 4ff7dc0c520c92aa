// Chooses the step of each node, and the places that hold their values. An elementwise node joins
// the group of its users if they are all in one, of its own shape.
#include "cpu/steps.h"
#include "ir/gated_delta.h"

bool cpu_keeps(const Node *node) {
  for (int i = 0; i < node->count; i++)
    if (node->in[i]->dtype == F64) return false;
  switch (node->op) {
    case OP_GATED_DELTA: {
      const Sym *size = node->in[0]->shape.dim[3];
      return sym_is_constant(size) && size->value <= MOST_KEY_SIZE;
    }
    case OP_SELECTIVE_SCAN:
    case OP_INTEGER_LINEAR: return true;
    case OP_SOFTMAX:
    case OP_NORM:
    case OP_ATTENTION:
    case OP_LINEAR:
    case OP_PACKED_LINEAR:
    case OP_MATMUL:
    case OP_CONV: return dtype_accumulator(node->dtype) == F32;
    default: return false;
  }
}

static StepFunction *function_of(const Node *node) {
  static StepFunction *const fused[OP_COUNT] = {[OP_SOFTMAX] = run_softmax,
                                                [OP_NORM] = run_norm,
                                                [OP_ATTENTION] = run_attention,
                                                [OP_LINEAR] = run_linear,
                                                [OP_INTEGER_LINEAR] = run_linear,
                                                [OP_PACKED_LINEAR] = run_packed_linear,
                                                [OP_MATMUL] = run_matmul,
                                                [OP_CONV] = run_conv,
                                                [OP_SELECTIVE_SCAN] = run_selective_scan};
  if (cpu_keeps(node)) return fused[node->op];
  if (is_mapped(node)) return run_group;
  if (op_info[node->op].class == CLASS_LEAF) return run_leaf;
  if (op_info[node->op].class == CLASS_VIEW) return run_view;
  switch (node->op) {
    case OP_LOOP: return NULL;
    case OP_BITCAST:
    case OP_PICK:
    case OP_AFTER: return run_view;
    case OP_CONCAT: return run_concat;
    case OP_PAD: return run_pad;
    case OP_GATHER: return run_gather;
    case OP_SCATTER:
      return node->dtype == F64 && node->attrs.scatter.combine != SCATTER_REPLACE ? run_on_mlx
                                                                                  : run_scatter;
    case OP_REDUCE: return node->dtype == F64 ? run_on_mlx : run_reduce;
    default: return run_on_mlx;
  }
}

typedef struct {
  const Node *root;  // the node of the step that computes it
  bool is_stored;
  int registers;             // of a root: no fewer than its group takes
  NodeList members;          // of a root
  int wanted[MOST_RESULTS];  // as in Step
  int *values;               // the numbers of its results
} Fact;

typedef struct {
  Graph *g;
  Schedule *schedule;
  BY_NODE(Fact) facts;
  int values;
} Scheduler;

static void form_groups(Scheduler *s, NodeList order) {
  const Region *region = s->schedule->region;
  for (int i = 0; i < region->results.count; i++) {
    const Node *node = region->results.items[i];
    AT(s->facts, node).is_stored = true;
    while (node->op == OP_RESHAPE) node = node->in[0];
    *AT(s->facts, node).wanted = i + 1;
    if (node->op == OP_PICK && node->in[0]->op != OP_LOOP)
      AT(s->facts, node->in[0]).wanted[node->attrs.pick.result] = i + 1;
  }
  for (int n = order.count - 1; n >= 0; n--) {
    const Node *node = order.items[n];
    Fact *fact = &AT(s->facts, node);
    if (fact->is_stored || !is_mapped(node) || !shape_same(&node->shape, &fact->root->shape) ||
        AT(s->facts, fact->root).registers + node->count > MOST_REGISTERS)
      fact->root = node, fact->registers = 1;
    AT(s->facts, fact->root).registers += node->count;
    for (int i = 0; i < node->count; i++) {
      Fact *operand = &AT(s->facts, node->in[i]);
      operand->is_stored |= !is_mapped(node) || (operand->root && operand->root != fact->root);
      operand->root = fact->root;
    }
  }
}

static int *new_values(Scheduler *s, int count) {
  int *values = NEW(s->g->arena, int, count);
  for (int i = 0; i < count; i++) values[i] = s->values++;
  return values;
}

static int *values_of(Scheduler *s, NodeList nodes) {
  int *values = NEW(s->g->arena, int, nodes.count);
  for (int i = 0; i < nodes.count; i++) values[i] = *AT(s->facts, nodes.items[i]).values;
  return values;
}

static void add_step(Scheduler *s, Node *node) {
  Graph *g = s->g;
  Fact *fact = &AT(s->facts, node);
  Step step = {node, function_of(node), .operands = {node->in, node->count}, .results = 1,
               .wanted = fact->wanted};
  if (node->op == OP_GATED_DELTA) step.several = run_gated_delta, step.results = DELTA_RESULTS;
  if (step.function == run_group) group_create(g, &step, fact->members);
  if (step.function == run_on_mlx) {
    Region *alone = NEW(g->arena, Region, 1);
    alone->args = step.operands;
    VEC_PUSH(g->arena, alone->results, node);
    step.tape = tape_create(g, alone);
  }
  if (node->op == OP_LOOP) {
    step.body = cpu_schedule(g, node_region(node));
    step.results = node_region(node)->results.count;
  }
  step.in = values_of(s, step.operands);
  if (node->op == OP_PICK) *step.in += (int)node->attrs.pick.result;
  step.out = fact->values = new_values(s, step.results);
  s->schedule->most_operands = (int)max64(s->schedule->most_operands, step.operands.count);
  VEC_PUSH(g->arena, s->schedule->steps, step);
}

static void note_last_uses(Scheduler *s) {
  Schedule *schedule = s->schedule;
  LastUses uses =
      last_uses_begin(s->g->arena, s->values, schedule->results, schedule->region->results.count);
  for (int n = schedule->steps.count - 1; n >= 0; n--) {
    Step *step = &schedule->steps.items[n];
    for (int i = 0; i < step->results; i++) last_uses_note(uses, step->out[i], &step->finished);
    for (int i = 0; i < step->operands.count; i++)
      last_uses_note(uses, step->in[i], &step->finished);
  }
}

// Values whose lives do not meet share a place, which keeps the places of a run in the cache.
static void assign_places(Scheduler *s) {
  Schedule *schedule = s->schedule;
  int *places = NEW(s->g->arena, int, s->values);
  VEC(int) vacant = {0};
  for (int i = 0; i < schedule->region->args.count; i++)
    schedule->args[i] = places[schedule->args[i]] = schedule->places++;
  FOR_EACH (step, schedule->steps) {
    for (int i = 0; i < step->operands.count; i++) step->in[i] = places[step->in[i]];
    for (int i = 0; i < step->results; i++) {
      int place = vacant.count ? vacant.items[--vacant.count] : schedule->places++;
      places[step->out[i]] = place;
      step->out[i] = place;
    }
    FOR_EACH (value, step->finished) VEC_PUSH(s->g->arena, vacant, *value = places[*value]);
  }
  for (int i = 0; i < schedule->region->results.count; i++)
    schedule->results[i] = places[schedule->results[i]];
}

const Schedule *cpu_schedule(Graph *g, const Region *region) {
  Schedule *schedule = NEW(g->arena, Schedule, 1);
  schedule->region = arena_copy(g->arena, region, sizeof *region);
  schedule->overwritten = overwritten_args(g, region);
  Scheduler s = {g, schedule, NEW_BY_NODE(g, Fact)};
  NodeList order = region_order(g, region);
  form_groups(&s, order);
  FOR_EACH (arg, region->args) AT(s.facts, *arg).values = new_values(&s, 1);
  FOR_EACH (node, order) {
    const Fact *fact = &AT(s.facts, *node);
    if (fact->values) continue;
    if (is_mapped(*node)) VEC_PUSH(g->arena, AT(s.facts, fact->root).members, *node);
    if (fact->root == *node) add_step(&s, *node);
  }
  schedule->args = values_of(&s, region->args);
  schedule->results = values_of(&s, region->results);
  note_last_uses(&s);
  assign_places(&s);
  return schedule;
}

void cpu_describe(const Schedule *schedule, Text *text) {
  FOR_EACH (step, schedule->steps) {
    if (step->function == run_leaf || step->function == run_view) continue;
    text_add(text, "%s %s\n", step->tape ? "mlx" : "cpu",
             step->group ? "map" : op_info[step->node->op].name);
    if (step->body) cpu_describe(step->body, text);
  }
}
