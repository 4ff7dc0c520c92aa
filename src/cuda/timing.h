// The GPU time of each step, for a trace or a profiler. The steps of such a run are launched one
// by one, with an event between each two.
#pragma once

#include "base/timeline.h"
#include "cuda/schedule.h"

typedef struct StepTimes {
  struct Mark {
    CUevent event;
    const Step *step;  // that ends here; NULL for the first mark
  } * marks;
  atomic_int count;
  int64_t started;
} StepTimes;

MUST_USE Status step_times_mark(StepTimes *times, CUstream stream, const Step *step);
// Once the stream has been waited for. Adds a span for each step, and gives their sum.
MUST_USE Status step_times_report(StepTimes *times, Timeline *timeline, int64_t *out_total);
void step_times_deinit(StepTimes *times);
