// Chooses the first and last steps of a schedule that may run on slices of a batch. Each slice
// repeats their launches, at 1.4 us each, so they are few. The choice looks at structure alone.
#include "cuda/scheduler.h"

enum { MOST_HEAD = 9, MOST_TAIL = 3 };

static bool crosses(const Buffer *buffer, int cut) {
  return buffer->first_step < cut && buffer->end_step > cut;
}

static bool may_cut(const Scheduler *s, int cut) {
  FOR_EACH (buffer, s->in_arena)
    if (crosses(*buffer, cut) && (*buffer)->layout == BATCH_INSIDE) return false;
  return true;
}

static void mark_sliced(Scheduler *s, Buffer *buffer) {
  buffer->is_sliced = true;
  VEC_PUSH(s->g->arena, s->schedule->stages.sliced, buffer);
}

// Whether a node, or any that its kernel computes on the way, mixes entries.
static NodeSet find_mixing(Scheduler *s, NodeList order, const Batch *batch) {
  NodeSet mixes = NEW_BY_NODE(s->g, bool);
  FOR_EACH (each, order) {
    const Node *node = *each;
    AT(mixes, node) = AT(batch->mixes, node);
    for (int i = 0; i < node->count; i++)
      AT(mixes, node) |= !is_stored(s, node->in[i]) && AT(mixes, node->in[i]);
  }
  return mixes;
}

// It also does if it takes an argument or a result in another order than entry after entry, or a
// common buffer, which gathers from all entries. Steps with conditions must all see the same sizes.
static bool step_mixes(const Step *step, const Region *region, NodeSet mixes) {
  if (step->condition) return true;
  FOR_EACH (operand, step->operands) {
    const Buffer *buffer = operand->buffer;
    if (buffer && buffer->is_common) return true;
    if (!buffer || (buffer->place != IN_ARGUMENT && buffer->place != IN_RESULT)) continue;
    const NodeList *nodes = buffer->place == IN_RESULT ? &region->results : &region->args;
    if (AT(mixes, nodes->items[buffer->index])) return true;
  }
  return AT(mixes, step->root);
}

// What crosses a cut keeps its memory while other slices pass.
static void cut_ends(Scheduler *s, NodeList order) {
  Stages *stages = &s->schedule->stages;
  FOR_EACH (buffer, s->in_arena) (*buffer)->layout = BATCH_INSIDE;  // as a kernel's scratch may be
  FOR_EACH (node, order) {
    Buffer *buffer = AT(s->placements, *node).buffer;
    if (buffer) buffer->layout = AT(stages->batch->layouts, *node);
  }
  stages->head_end = (int)min64(stages->head_end, MOST_HEAD);
  stages->tail_start = (int)max64(stages->tail_start, s->schedule->steps.count - MOST_TAIL);
  while (!may_cut(s, stages->head_end)) stages->head_end--;
  while (!may_cut(s, stages->tail_start)) stages->tail_start++;
  FOR_EACH (each, s->in_arena) {
    Buffer *buffer = *each;
    buffer->is_early = crosses(buffer, stages->head_end);
    buffer->is_late = crosses(buffer, stages->tail_start);
    if ((buffer->is_early || buffer->is_late) && buffer->layout == BATCH_OUTERMOST)
      mark_sliced(s, buffer);
  }
}

void find_stages(Scheduler *s, const Region *region, NodeList order, Buffer *const *results) {
  Graph *g = s->g;
  const Batch *batch = schedule_has_only_kernels(s->schedule) ? region_batch(g, region) : NULL;
  if (!batch) return;
  bool *is_sliced = NEW(g->arena, bool, region->args.count);
  int steps = s->schedule->steps.count;
  Stages *stages = &s->schedule->stages;
  *stages = (Stages){batch, steps, 0, is_sliced};
  NodeSet mixes = find_mixing(s, order, batch);
  for (int n = 0; n < steps; n++) {
    if (!step_mixes(s->schedule->steps.items[n], region, mixes)) continue;
    stages->head_end = (int)min64(stages->head_end, n);
    stages->tail_start = n + 1;
  }
  for (int i = 0; i < region->args.count; i++) {
    Node *arg = region->args.items[i];
    is_sliced[i] = AT(batch->layouts, arg) == BATCH_OUTERMOST && !AT(mixes, arg);
    if (is_sliced[i]) mark_sliced(s, buffer_of(s, arg));
  }
  for (int i = 0; i < region->results.count; i++) mark_sliced(s, results[i]);
  if (stages->tail_start || steps > MOST_HEAD + MOST_TAIL) cut_ends(s, order);
}
