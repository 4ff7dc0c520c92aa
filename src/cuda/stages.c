// Chooses the first and last steps of a schedule that may run on slices of a batch. Each slice
// repeats their launches, at 1.4 us each, so they are few. The choice looks at structure alone.
#include "cuda/scheduler.h"

enum { MOST_HEAD = 9, MOST_TAIL = 3 };

// What the steps do with one buffer of the arena.
typedef struct {
  Buffer *buffer;
  int first, last;
  BatchLayout layout;
} Life;

typedef VEC(Life) Lives;

// While this works, a buffer's `last_step` is its place among the lives, from 1.
static Lives find_lives(Scheduler *s, NodeList order, const Batch *batch) {
  Lives lives = {0};
  for (int n = 0; n < s->schedule->steps.count; n++)
    FOR_EACH (operand, s->schedule->steps.items[n]->operands) {
      Buffer *buffer = operand->buffer;
      if (!buffer || buffer->place != IN_ARENA) continue;
      if (!buffer->last_step) {
        VEC_PUSH(s->g->arena, lives, {buffer, n, n, BATCH_INSIDE});  // as a kernel's scratch may be
        buffer->last_step = lives.count;
      }
      lives.items[buffer->last_step - 1].last = n;
    }
  FOR_EACH (node, order) {
    const Buffer *buffer = s->placements[(*node)->id].buffer;
    if (buffer && buffer->last_step)
      lives.items[buffer->last_step - 1].layout = batch->layouts[(*node)->id];
  }
  return lives;
}

static bool crosses(const Life *life, int cut) { return life->first < cut && life->last >= cut; }

static bool may_cut(Lives lives, int cut) {
  FOR_EACH (life, lives)
    if (crosses(life, cut) && life->layout == BATCH_INSIDE) return false;
  return true;
}

static void mark_sliced(Scheduler *s, Buffer *buffer) {
  buffer->is_sliced = true;
  VEC_PUSH(s->g->arena, s->schedule->stages.sliced, buffer);
}

// Whether a node, or any that its kernel computes on the way, mixes entries.
static const bool *find_mixing(Scheduler *s, NodeList order, const Batch *batch) {
  bool *mixes = NEW(s->g->arena, bool, s->placed);
  FOR_EACH (each, order) {
    const Node *node = *each;
    mixes[node->id] = batch->mixes[node->id];
    for (int i = 0; i < node->count; i++)
      mixes[node->id] |= !is_stored(s, node->in[i]) && mixes[node->in[i]->id];
  }
  return mixes;
}

// It also does if it takes an argument or a result in another order than entry after entry, or a
// common buffer, which gathers from all entries. Steps with conditions must all see the same sizes.
static bool step_mixes(const Step *step, const Region *region, const bool *mixes) {
  if (step->condition) return true;
  FOR_EACH (operand, step->operands) {
    const Buffer *buffer = operand->buffer;
    if (buffer && buffer->is_common) return true;
    if (!buffer || (buffer->place != IN_ARGUMENT && buffer->place != IN_RESULT)) continue;
    const NodeList *nodes = buffer->place == IN_RESULT ? &region->results : &region->args;
    if (mixes[nodes->items[buffer->index]->id]) return true;
  }
  return mixes[step->root->id];
}

// What crosses a cut keeps its memory while other slices pass.
static void cut_ends(Scheduler *s, Lives lives) {
  Stages *stages = &s->schedule->stages;
  stages->head_end = (int)min64(stages->head_end, MOST_HEAD);
  stages->tail_start = (int)max64(stages->tail_start, s->schedule->steps.count - MOST_TAIL);
  while (!may_cut(lives, stages->head_end)) stages->head_end--;
  while (!may_cut(lives, stages->tail_start)) stages->tail_start++;
  FOR_EACH (life, lives) {
    life->buffer->is_early = crosses(life, stages->head_end);
    life->buffer->is_late = crosses(life, stages->tail_start);
    if ((life->buffer->is_early || life->buffer->is_late) && life->layout == BATCH_OUTERMOST)
      mark_sliced(s, life->buffer);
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
  const bool *mixes = find_mixing(s, order, batch);
  for (int n = 0; n < steps; n++) {
    if (!step_mixes(s->schedule->steps.items[n], region, mixes)) continue;
    stages->head_end = (int)min64(stages->head_end, n);
    stages->tail_start = n + 1;
  }
  for (int i = 0; i < region->args.count; i++) {
    Node *arg = region->args.items[i];
    is_sliced[i] = batch->layouts[arg->id] == BATCH_OUTERMOST && !mixes[arg->id];
    if (is_sliced[i]) mark_sliced(s, buffer_of(s, arg));
  }
  for (int i = 0; i < region->results.count; i++) mark_sliced(s, results[i]);
  if (stages->tail_start || steps > MOST_HEAD + MOST_TAIL) cut_ends(s, find_lives(s, order, batch));
}
