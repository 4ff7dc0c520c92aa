#include "onnx/partition.h"

#include "onnx/communication.h"

typedef struct {
  Arena *arena;
  const OnnxGraph *graph;
  const char **reasons;
  int *producers;  // by value: one more than the node's index, or 0
  int *levels;
} Partitioner;

static bool is_tensor(const OnnxValue *value) {
  return !value->type.is_sequence && !value->type.is_optional;
}

static const OnnxValue *operand(const OnnxNode *node, int index) {
  return index < node->inputs.count ? node->inputs.items[index]
                                    : node->captures.items[index - node->inputs.count];
}

static int operand_count(const OnnxNode *node) { return node->inputs.count + node->captures.count; }

static int producer(const Partitioner *p, const OnnxValue *value) {
  return value ? p->producers[value->id] - 1 : -1;
}

// A node's level is the most changes of hands on any path to it, so edges never lead to a lower
// level, and a path between two claimed nodes of one level holds claimed nodes alone.
static void assign_levels(Partitioner *p) {
  int communicating = 0;  // the level of the last such node, as they must keep their order
  for (int n = 0; n < p->graph->nodes.count; n++) {
    const OnnxNode *node = &p->graph->nodes.items[n];
    p->levels[n] = !p->reasons[n];  // claimed nodes have the odd levels
    for (int i = 0; i < operand_count(node); i++) {
      int source = producer(p, operand(node, i));
      if (source >= 0)
        p->levels[n] =
            (int)max64(p->levels[n], p->levels[source] + (!p->reasons[source] != !p->reasons[n]));
    }
    if (!p->reasons[n] && node_communicates(node))
      communicating = p->levels[n] = (int)max64(p->levels[n], communicating);
  }
}

static bool decline_producer(Partitioner *p, const OnnxValue *value, int level) {
  int source = producer(p, value);
  if (source < 0 || is_tensor(value) || p->reasons[source] || p->levels[source] == level)
    return false;
  p->reasons[source] =
      arena_format(p->arena, "a plugin cannot hand over sequence or optional '%s'", value->name);
  return true;
}

static bool decline_escaping_values(Partitioner *p) {
  bool changed = false;
  FOR_EACH (result, p->graph->outputs) changed |= decline_producer(p, *result, -1);
  for (int n = p->graph->nodes.count - 1; n >= 0; n--) {
    const OnnxNode *node = &p->graph->nodes.items[n];
    for (int i = 0; i < operand_count(node); i++)
      changed |= decline_producer(p, operand(node, i), p->reasons[n] ? -1 : p->levels[n]);
  }
  return changed;
}

static bool decline_stranded_users(Partitioner *p, OperandHome home) {
  bool changed = false;
  for (int n = 0; home != OPERANDS_ON_HOST && n < p->graph->nodes.count; n++) {
    const OnnxNode *node = &p->graph->nodes.items[n];
    for (int i = 0; !p->reasons[n] && i < operand_count(node); i++) {
      const OnnxValue *value = operand(node, i);
      if (!value || is_tensor(value)) continue;
      int source = producer(p, value);
      if (source >= 0 ? !p->reasons[source]
                      : !value->type.is_sequence || home != OPERANDS_OUT_OF_REACH)
        continue;
      p->reasons[n] = arena_format(
          p->arena, "with device_tensors, a plugin cannot be handed sequence or optional '%s'",
          value->name);
      changed = true;
    }
  }
  return changed;
}

int onnx_partition(Arena *arena, const OnnxModel *model, OperandHome home, const char **reasons,
                   int *out_groups) {
  const OnnxGraph *graph = &model->graph;
  Partitioner p = {arena, graph, reasons, NEW(arena, int, model->values.count), out_groups};
  for (int n = 0; n < graph->nodes.count; n++)
    FOR_EACH (result, graph->nodes.items[n].outputs)
      if (*result) p.producers[(*result)->id] = n + 1;
  do assign_levels(&p);
  while (decline_escaping_values(&p) || decline_stranded_users(&p, home));

  int *numbers = NEW(arena, int, graph->nodes.count + 2), count = 0;
  for (int n = 0; n < graph->nodes.count; n++) {
    if (!reasons[n] && !numbers[p.levels[n]]) numbers[p.levels[n]] = ++count;
    out_groups[n] = reasons[n] ? -1 : numbers[p.levels[n]] - 1;
  }
  return count;
}
