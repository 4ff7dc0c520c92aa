// A session's events, for a Chrome trace or for ONNX Runtime's profiler. It holds a bounded number,
// and costs one load when nobody wants them. Any thread may add one.
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/arena.h"

typedef enum { EVENT_SPAN = 'X', EVENT_INSTANT = 'i', EVENT_COUNTER = 'C' } EventKind;
enum { MAX_EVENT_ARGS = 4 };

typedef struct Event {
  EventKind kind;
  const char *category;  // a literal, as are the keys
  const char *name;
  int64_t start, duration;  // nanoseconds of timeline_now
  struct EventArg {
    const char *key;   // NULL ends the list
    const char *text;  // or NULL for the number
    int64_t number;
  } args[MAX_EVENT_ARGS];
  int thread;
  const void *profiler;
} Event;

// The profiler that watches the run on this thread, or NULL. Events are marked with it.
extern _Thread_local const void *timeline_profiler;

typedef struct Timeline {
  atomic_int listeners;         // events are kept while there is one
  atomic_int kernel_listeners;  // and then also the GPU time of each kernel, which rules out replay
  pthread_mutex_t lock;
  Arena arena;
  VEC(Event *) events;
  int64_t dropped;
} Timeline;

#define TIMELINE_INITIALIZER ((Timeline){.lock = PTHREAD_MUTEX_INITIALIZER})
void timeline_deinit(Timeline *timeline);

int64_t timeline_now(void);

// These accept a NULL timeline.
static inline bool timeline_is_on(Timeline *timeline) { return timeline && timeline->listeners; }
static inline int64_t span_begin(Timeline *timeline) {
  return timeline_is_on(timeline) ? timeline_now() : 0;
}
void span_end(Timeline *timeline, const char *name, int64_t start);
void timeline_count(Timeline *timeline, const char *name, int64_t value);
void timeline_add(Timeline *timeline, Event event);  // copies its texts
