#include "ep/profiler.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
  OrtEpProfilerImpl base;
  Timeline *timeline;
  int64_t started, offset;  // on our clock, and on ONNX Runtime's; `started` is 0 while it is off
} Profiler;

static void stop_listening(Profiler *profiler) {
  Timeline *timeline = profiler->timeline;
  if (!profiler->started) return;
  pthread_mutex_lock(&timeline->lock);
  timeline->kernel_listeners--;
  if (!--timeline->listeners) {  // there is room again for the next run that is profiled
    arena_deinit(&timeline->arena);
    memset(&timeline->events, 0, sizeof timeline->events);
  }
  pthread_mutex_unlock(&timeline->lock);
  profiler->started = 0;
}

// The profile of a run that is refused is not ended.
static void release(OrtEpProfilerImpl *profiler) {
  stop_listening((Profiler *)profiler);
  free(profiler);
}

// These two stand around each call of Compute, on its thread.
static OrtStatus *start_event(OrtEpProfilerImpl *profiler, uint64_t id) {
  (void)id;
  timeline_profiler = profiler;
  return NULL;
}

static OrtStatus *stop_event(OrtEpProfilerImpl *profiler, uint64_t id,
                             const OrtProfilingEvent *event) {
  (void)profiler, (void)id, (void)event;
  timeline_profiler = NULL;
  return NULL;
}

static OrtStatus *start(OrtEpProfilerImpl *base, int64_t offset) {
  Profiler *profiler = (Profiler *)base;
  profiler->timeline->listeners += !profiler->started;
  profiler->timeline->kernel_listeners += !profiler->started;
  profiler->started = timeline_now();
  profiler->offset = offset;
  return NULL;
}

static Status hand_over(const Profiler *profiler, const Event *event,
                        OrtProfilingEventsContainer *container) {
  const char *keys[MAX_EVENT_ARGS], *values[MAX_EVENT_ARGS];
  size_t count = 0;
  for (int i = 0; i < MAX_EVENT_ARGS; i++)
    if (event->args[i].text)
      keys[count] = event->args[i].key, values[count++] = event->args[i].text;
  OrtProfilingEvent *made;
  TRY(from_ort(
      ort_ep->CreateProfilingEvent(strcmp(event->category, "mlx") ? OrtProfilingEventCategory_KERNEL
                                                                  : OrtProfilingEventCategory_API,
                                   getpid(), event->thread, event->name,
                                   (event->start - profiler->started + profiler->offset) / 1000,
                                   event->duration / 1000, keys, values, count, &made)));
  Status status = from_ort(ort_ep->ProfilingEventsContainer_AddEvents(
      container, (const OrtProfilingEvent *[]){made}, 1));
  ort_ep->ReleaseProfilingEvent(made);
  return status;
}

static OrtStatus *end(OrtEpProfilerImpl *base, OrtProfilingEventsContainer *container) {
  Profiler *profiler = (Profiler *)base;
  Timeline *timeline = profiler->timeline;
  if (!profiler->started) return NULL;
  Status status = OK;
  pthread_mutex_lock(&timeline->lock);
  FOR_EACH (event, timeline->events)
    if (!status && (*event)->kind == EVENT_SPAN && (*event)->profiler == profiler &&
        (*event)->start >= profiler->started)
      status = hand_over(profiler, *event, container);
  pthread_mutex_unlock(&timeline->lock);
  stop_listening(profiler);
  return to_ort(status);
}

Status profiler_create(Timeline *timeline, OrtEpProfilerImpl **out_profiler) {
  Profiler *profiler = malloc(sizeof *profiler);
  if (!profiler) return out_of_memory();
  *profiler = (Profiler){{ORT_API_VERSION, release, start, start_event, stop_event, end}, timeline};
  *out_profiler = &profiler->base;
  return OK;
}
