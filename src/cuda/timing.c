#include "cuda/timing.h"

#include <stdlib.h>

// A long loop's later trips count towards the loop's own step.
enum { MOST_MARKS = 1 << 14 };

// Holds the stream while the host keeps adding steps. Else the GPU would wait for each launch, and
// a short kernel's time would be mostly that.
static void hold_stream(void *context) {
  enum { PAUSE_NANOSECONDS = 30000 };
  const StepTimes *times = context;
  for (int seen = -1; seen != times->count;) {
    seen = times->count;
    for (int64_t end = timeline_now() + PAUSE_NANOSECONDS; timeline_now() < end;) continue;
  }
}

Status step_times_mark(StepTimes *times, CUstream stream, const Step *step) {
  if (!times->marks && !(times->marks = calloc(MOST_MARKS, sizeof *times->marks)))
    return out_of_memory();
  if (!step) {
    times->count = 0;
    times->started = timeline_now();
    TRY(CU(cuLaunchHostFunc, stream, hold_stream, times));
  }
  if (times->count == MOST_MARKS) times->count--;
  struct Mark *mark = &times->marks[times->count];
  if (!mark->event) TRY(CU(cuEventCreate, &mark->event, CU_EVENT_DEFAULT));
  mark->step = step;
  times->count++;
  return CU(cuEventRecord, mark->event, stream);
}

Status step_times_report(StepTimes *times, Timeline *timeline, int64_t *out_total) {
  *out_total = 0;
  for (int i = 1; i < times->count; i++) {
    float milliseconds = 0;
    TRY(CU(cuEventElapsedTime, &milliseconds, times->marks[i - 1].event, times->marks[i].event));
    const Step *step = times->marks[i].step;
    int64_t duration = (int64_t)(milliseconds * 1e6);
    timeline_add(timeline, (Event){EVENT_SPAN,
                                   "gpu.kernel",
                                   step->name,
                                   times->started + *out_total,
                                   duration,
                                   {{"node", step->origin}}});
    *out_total += duration;
  }
  return OK;
}

void step_times_deinit(StepTimes *times) {
  for (int i = 0; times->marks && i < MOST_MARKS && times->marks[i].event; i++)
    driver.cuEventDestroy(times->marks[i].event);
  free(times->marks);
}
