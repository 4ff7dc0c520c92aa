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

static Bay *take_bay(Arena *arena, Bays *all, Bays *vacant, int64_t bytes) {
  if (!vacant->count) {
    VEC_PUSH(arena, *all, NEW(arena, Bay, 1));
    return all->items[all->count - 1];
  }
  Bay **best = vacant->items;
  FOR_EACH (bay, *vacant)
    if (fits_better(*bay, *best, bytes)) best = bay;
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

void lay_out_arena(Scheduler *s) {
  Graph *g = s->g;
  Schedule *schedule = s->schedule;
  for (int n = 0; n < schedule->steps.count; n++)
    FOR_EACH (operand, schedule->steps.items[n]->operands)
      if (operand->buffer) operand->buffer->last_step = n;

  Bays all = {0}, vacant = {0}, *vacated = NEW(g->arena, Bays, schedule->steps.count);
  for (int n = 0; n < schedule->steps.count; n++) {
    FOR_EACH (operand, schedule->steps.items[n]->operands) {
      Buffer *buffer = operand->buffer;
      if (!buffer || buffer->place != IN_ARENA || buffer->first_step >= 0) continue;
      buffer->first_step = n;
      Bay *bay = take_bay(g->arena, &all, &vacant, buffer->bytes->value);
      move_in(g, bay, buffer);
      VEC_PUSH(g->arena, vacated[buffer->last_step], bay);
    }
    FOR_EACH (bay, vacated[n]) VEC_PUSH(g->arena, vacant, *bay);
  }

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
