// The runs of one session that are under way, and how a caller ends one early.
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include "ep/api.h"

typedef struct Runs {
  pid_t process;  // in which the session's back end was made, or 0 if it has none
  pthread_mutex_t lock;
  const bool **flags;  // the terminate flag of each
  int count, capacity;
} Runs;

#define RUNS_INITIALIZER ((Runs){.lock = PTHREAD_MUTEX_INITIALIZER})
void runs_deinit(Runs *runs);

MUST_USE Status run_begin(Runs *runs, const OrtRunOptions *options);
void run_end(Runs *runs, const OrtRunOptions *options);

// The terminate flag of the run that a call of Compute belongs to, on whichever thread; or NULL.
const bool *runs_stop_flag(Runs *runs, const OrtKernelContext *context);
