// Lays the buffers of a schedule out in its arena. Buffers whose lives do not meet share a bay,
// which is as large as the largest of them in each run. The sizes of the traced run pick the bays.
#include "cuda/scheduler.h"

typedef struct {
  VEC(Sym *) sizes;  // none is known to be below another
  int64_t bytes_now;
  VEC(Buffer *) buffers;
} Bay;

typedef VEC(Bay *) Bays;

// The smallest bay that is large enough, or else the largest.
static bool fits_better(const Bay *a, const Bay *b, int64_t bytes) {
  return a->bytes_now >= bytes && b->bytes_now >= bytes ? a->bytes_now < b->bytes_now
                                                        : a->bytes_now > b->bytes_now;
}

// On another track, a vacant bay's last buffer may still be in use.
static Bay *take_bay(Arena *arena, Bays *all, Bays *vacant, const Step *step, int64_t bytes) {
  Bay **best = NULL;
  FOR_EACH (bay, *vacant)
    if (progress_within(&(*bay)->buffers.items[(*bay)->buffers.count - 1]->used, &step->after) &&
        (!best || fits_better(*bay, *best, bytes)))
      best = bay;
  if (!best) {
    VEC_PUSH(arena, *all, NEW(arena, Bay, 1));
    return all->items[all->count - 1];
  }
  Bay *taken = *best;
  *best = vacant->items[--vacant->count];
  return taken;
}

static void move_in(Graph *g, Bay *bay, Buffer *buffer) {
  VEC_PUSH(g->arena, bay->buffers, buffer);
  bay->bytes_now = max64(bay->bytes_now, buffer->bytes->value);
  FOR_EACH (size, bay->sizes) {
    Sym *larger = sym_max(g, *size, buffer->bytes);
    if (!sym_same(larger, *size) && !sym_same(larger, buffer->bytes)) continue;
    *size = larger;
    return;
  }
  VEC_PUSH(g->arena, bay->sizes, buffer->bytes);
}

// As a balanced tree, which stays shallow.
static Sym *largest(Graph *g, Sym *const *sizes, int count) {
  return count == 1 ? sizes[0]
                    : sym_max(g, largest(g, sizes, count / 2),
                              largest(g, sizes + count / 2, count - count / 2));
}

typedef struct {
  Graph *g;
  const Schedule *schedule;
  Bays all, vacant, *vacated;  // the last by step
} Planner;

static void settle(Planner *p, Buffer *buffer, int step) {
  Bay *bay = take_bay(p->g->arena, &p->all, &p->vacant, p->schedule->steps.items[step],
                      buffer->bytes->value);
  move_in(p->g, bay, buffer);
  if (!buffer->is_late) VEC_PUSH(p->g->arena, p->vacated[buffer->end_step - 1], bay);
}

static Bays fill_bays(const Scheduler *s) {
  Graph *g = s->g;
  Planner p = {g, s->schedule, .vacated = NEW(g->arena, Bays, s->schedule->steps.count)};
  FOR_EACH (buffer, s->in_arena)
    if ((*buffer)->is_early) settle(&p, *buffer, 0);
  int step = 0;
  FOR_EACH (buffer, s->in_arena) {
    for (; step < (*buffer)->first_step; step++)
      FOR_EACH (bay, p.vacated[step]) VEC_PUSH(g->arena, p.vacant, *bay);
    if (!(*buffer)->is_early) settle(&p, *buffer, step);
  }
  return p.all;
}

void lay_out_arena(Scheduler *s) {
  Graph *g = s->g;
  Schedule *schedule = s->schedule;
  Bays all = fill_bays(s);
  Sym *end = sym_int(g, 0), *unit = sym_int(g, BUFFER_ALIGNMENT);
  FOR_EACH (bay, all) {
    FOR_EACH (buffer, (*bay)->buffers) (*buffer)->offset = end;
    end = sym_add(
        g, end,
        sym_mul(g, sym_ceil_div(g, largest(g, (*bay)->sizes.items, (*bay)->sizes.count), unit),
                unit));
  }
  schedule->own_bytes = end;
  schedule->bytes = sym_add(g, end, s->nested_bytes);
}
