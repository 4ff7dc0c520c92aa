#include "onnx/communication.h"

#include <stdlib.h>
#include <string.h>

#include "base/map.h"
#include "onnx/registry.h"

bool node_is_collective(const OnnxNode *node) {
  for (const OnnxOp *op = collective_ops; op->name; op++)
    if (!strcmp(op->name, node->op) && !strcmp(op->domain, node->domain)) return true;
  return false;
}

bool node_communicates(const OnnxNode *node) {
  FOR_EACH (attr, node->attrs)
    for (int i = 0; attr->graph && i < attr->graph->nodes.count; i++)
      if (node_communicates(&attr->graph->nodes.items[i])) return true;
  return node_is_collective(node);
}

typedef struct {
  size_t due;  // the first place in the file of a communicating node that needs this one
  int index;
} Turn;

static int compare_turns(const void *left, const void *right) {
  const Turn *a = left, *b = right;
  return a->due != b->due ? (a->due > b->due) - (a->due < b->due) : a->index - b->index;
}

// The most urgent node that uses `value`, or NULL.
static void **user_of(Arena *arena, Map *users, const OnnxValue *value) {
  return map_slot(arena, users, &value->id, sizeof value->id);
}

static void note_uses(Arena *arena, Map *users, const OnnxValues *values, Turn *turn) {
  FOR_EACH (value, *values) {
    void **user = *value ? user_of(arena, users, *value) : NULL;
    if (user && (!*user || ((Turn *)*user)->due > turn->due)) *user = turn;
  }
}

const int *order_communication(Arena *arena, OnnxGraph *graph, const size_t *places) {
  int count = graph->nodes.count, *order = NEW(arena, int, count);
  Turn *turns = NEW(arena, Turn, count);
  Map users = {0};
  for (int n = count - 1; n >= 0; n--) {
    const OnnxNode *node = &graph->nodes.items[n];
    turns[n] = (Turn){node_communicates(node) ? places[n] : SIZE_MAX, n};
    FOR_EACH (value, node->outputs) {
      const Turn *user = *value ? *user_of(arena, &users, *value) : NULL;
      if (user && user->due < turns[n].due) turns[n].due = user->due;
    }
    note_uses(arena, &users, &node->inputs, &turns[n]);
    note_uses(arena, &users, &node->captures, &turns[n]);
  }
  qsort(turns, count, sizeof *turns, compare_turns);
  OnnxNode *nodes = graph->nodes.items;
  const OnnxNode *former = arena_copy(arena, nodes, count * sizeof *nodes);
  for (int n = 0; n < count; n++) {
    order[n] = turns[n].index;
    nodes[n] = former[order[n]];
  }
  return order;
}
