#include "base/timeline.h"

#include <time.h>

enum { MOST_BYTES = 64 << 20, MOST_TEXT = 1000 };

_Thread_local const void *timeline_profiler;

void timeline_deinit(Timeline *timeline) { arena_deinit(&timeline->arena); }

int64_t timeline_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

typedef struct {
  Timeline *timeline;
  Event event;
} Addition;

static void add_copy(void *context) {
  const Addition *addition = context;
  Arena *arena = &addition->timeline->arena;
  Event *event = arena_copy(arena, &addition->event, sizeof *event);
  event->name = arena_format(arena, "%.*s", MOST_TEXT, event->name);
  for (int i = 0; i < MAX_EVENT_ARGS; i++)
    if (event->args[i].text)
      event->args[i].text = arena_format(arena, "%.*s", MOST_TEXT, event->args[i].text);
  VEC_PUSH(arena, addition->timeline->events, event);
}

void timeline_add(Timeline *timeline, Event event) {
  static atomic_int threads;
  static _Thread_local int thread;
  if (!timeline_is_on(timeline)) return;
  if (!thread) thread = ++threads;
  event.thread = thread;
  event.profiler = timeline_profiler;
  pthread_mutex_lock(&timeline->lock);
  Status status = timeline->arena.bytes < MOST_BYTES
                      ? arena_try(&timeline->arena, add_copy, &(Addition){timeline, event})
                      : out_of_memory();
  timeline->dropped += status != OK;
  pthread_mutex_unlock(&timeline->lock);
  status_free(status);
}

void span_end(Timeline *timeline, const char *name, int64_t start) {
  if (start)
    timeline_add(timeline, (Event){EVENT_SPAN, "mlx", name, start, timeline_now() - start});
}

void timeline_count(Timeline *timeline, const char *name, int64_t value) {
  if (timeline_is_on(timeline))
    timeline_add(timeline, (Event){EVENT_COUNTER, "mlx", name, timeline_now(),
                                   .args = {{"value", .number = value}}});
}
