// A group of elementwise nodes as a small program. It is interpreted on one register's worth of
// elements at a time, so only its operands and its result touch memory.
#include <stdatomic.h>

#include "cpu/steps.h"

enum { TILES_BY_TASK = 64 };

typedef struct {
  const Node *node;
  int in[3];  // registers: the step's operands, then one for each instruction
} Instruction;

typedef struct Group {
  VEC(Instruction) code;
  int lanes;  // in a register
} Group;

bool is_mapped(const Node *node) {
  if (op_info[node->op].class != CLASS_MAP || node->op == OP_BITCAST) return false;
  if (node->op == OP_CHECK) return !dtype_is_float(node->dtype);
  return node->dtype != F64 && node->in[0]->dtype != F64;
}

static int position(NodeList nodes, const Node *node) {
  for (int i = 0; i < nodes.count; i++)
    if (nodes.items[i] == node) return i;
  return -1;
}

void group_create(Graph *g, Step *step, NodeList members) {
  Group *group = NEW(g->arena, Group, 1);
  NodeList operands = {0};
  int widest = 4;
  FOR_EACH (member, members)
    for (int i = 0; i < (*member)->count; i++) {
      Node *operand = (*member)->in[i];
      widest = (int)max64(widest, max64(lane_size(operand->dtype), lane_size((*member)->dtype)));
      if (position(members, operand) < 0 && position(operands, operand) < 0)
        VEC_PUSH(g->arena, operands, operand);
    }
  FOR_EACH (member, members) {
    Instruction instruction = {*member};
    for (int i = 0; i < COUNT_OF(instruction.in); i++) {
      const Node *operand = (*member)->in[i < (*member)->count ? i : 0];
      int inner = position(members, operand);
      instruction.in[i] = inner < 0 ? position(operands, operand) : operands.count + inner;
    }
    VEC_PUSH(g->arena, group->code, instruction);
  }
  group->lanes = REGISTER_BYTES / widest;
  step->group = group;
  step->operands = operands;
}

typedef struct {
  const VectorCode *code;
  const Group *group;
  int operand_count;
  View operands[MOST_REGISTERS];
  uint32_t repeating;  // the operands that are the same in every tile
  char *out;
  int64_t count, tile;
  // By instruction: the checks that have failed, and their largest offenders.
  atomic_uint failed;
  _Atomic(int64_t) offenders[MOST_REGISTERS];
} Mapping;

static void check(Mapping *m, int number, const void *const *in, void *out, int64_t count) {
  const Node *node = m->group->code.items[number].node;
  DType lanes = lane_size(node->dtype) == 4 ? I32 : I64;
  const int32_t *ok = in[1];
  if (out != in[0]) m->code->widen(lanes, in[0], out, count);
  for (int64_t i = 0; i < count; i++) {
    if (ok[i]) continue;
    int64_t value = scalar_load(out, lanes, i), known = m->offenders[number];
    while (value > known && !atomic_compare_exchange_weak(&m->offenders[number], &known, value)) {
    }
    m->failed |= 1U << number;
    scalar_store(out, lanes, i, node->attrs.check.harmless);
  }
}

static void compute_tile(Mapping *m, Register *registers, const void **values, int64_t first,
                         int64_t count) {
  int last = m->group->code.count - 1;
  for (int n = 0; n <= last; n++) {
    const Instruction *instruction = &m->group->code.items[n];
    const Node *node = instruction->node;
    const void *in[] = {values[instruction->in[0]], values[instruction->in[1]],
                        values[instruction->in[2]]};
    DType dtype = node->dtype;
    char *result = n == last ? m->out + first * dtype_size(dtype) : NULL;
    bool is_direct = result && dtype_size(dtype) == lane_size(dtype);
    void *out = is_direct ? result : registers[m->operand_count + n].bytes;
    values[m->operand_count + n] = out;
    if (node->op == OP_CHECK) {
      check(m, n, in, out, count);
    } else {
      lanes_apply(m->code, node->op, node->in[node->op == OP_SELECT]->dtype, dtype, in, out, count);
    }
    if (result && !is_direct) m->code->narrow(dtype, out, result, count);
    if (result || !dtype_is_half(dtype)) continue;
    Register rounded;
    m->code->narrow(dtype, out, &rounded, count);
    m->code->widen(dtype, &rounded, out, count);
  }
}

static void compute_tiles(void *context, size_t task) {
  Mapping *m = context;
  Register registers[MOST_REGISTERS];
  const void *values[MOST_REGISTERS];
  int64_t start = (int64_t)task * TILES_BY_TASK * m->tile;
  int64_t end = min64(start + TILES_BY_TASK * m->tile, m->count);
  for (int64_t first = start; first < end; first += m->tile) {
    int64_t count = min64(m->tile, end - first);
    for (int i = 0; i < m->operand_count; i++)
      if (first == start || !(m->repeating >> i & 1))
        values[i] = lanes_load(m->code, &m->operands[i], first, count, &registers[i]);
    compute_tile(m, registers, values, first, count);
  }
}

// After how many elements a merged layout repeats itself.
static int64_t period(const Layout *layout) {
  return layout_count(layout) / (layout->strides[0] ? 1 : layout->dims[0]);
}

// A whole number of rows, if they are short, so that a bias is loaded once.
static int64_t tile_size(const Group *group, const Layout *shape) {
  int64_t row = shape->rank ? shape->dims[shape->rank - 1] : 1;
  return row < group->lanes ? group->lanes / row * row : group->lanes;
}

static View result_memory(Run *run, const Node *node, const View *const *in, const Layout *shape) {
  for (int i = 0; i < run->step->operands.count; i++)
    if (in[i]->dtype == node->dtype && layout_count(&in[i]->layout) == layout_count(shape) &&
        run_may_overwrite(run, in, i))
      return (View){in[i]->data, node->dtype, in[i]->block, *shape};
  return run_result(run);
}

View run_group(Run *run, const Node *node, const View *const *in) {
  Layout shape = run_shape(run, node);
  View out = result_memory(run, node, in, &shape);
  Mapping m;  // too large to clear for each step
  m.code = run->code, m.group = run->step->group, m.operand_count = run->step->operands.count;
  m.out = out.data, m.count = layout_count(&shape), m.tile = tile_size(m.group, &shape);
  m.repeating = 0;
  atomic_init(&m.failed, 0);
  for (int n = 0; n < m.group->code.count; n++) atomic_init(&m.offenders[n], INT64_MIN);
  for (int i = 0; i < m.operand_count; i++) {
    Layout spread = layout_broadcast(&in[i]->layout, &shape);
    m.operands[i] = (View){in[i]->data, in[i]->dtype, NULL, layout_merged(&spread)};
    if (m.count > m.tile && m.tile % period(&m.operands[i].layout) == 0) m.repeating |= 1U << i;
  }
  workers_run(ceil_div(m.count, TILES_BY_TASK * m.tile), compute_tiles, &m);
  if (!m.failed) return out;
  int first = __builtin_ctz(m.failed);
  const Attrs *attrs = &m.group->code.items[first].node->attrs;
  Status failure =
      check_failure(attrs->check.what, m.offenders[first], run_eval(run, attrs->check.limit));
  arena_raise(&run->arena, annotate(failure, "%s", attrs->check.origin));
}
