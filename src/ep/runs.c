// ONNX Runtime's API sets a run's terminate flag, but neither reads it nor says which run a call of
// Compute is for. Both are found by looking, and only the flag of a run under way is ever read.
#include "ep/runs.h"

#include <stdlib.h>
#include <string.h>

#include "base/process.h"

enum { MOST_OPTIONS_BYTES = 64, MOST_CONTEXT_WORDS = 16 };

static int terminate_offset = -1;

// It watches which byte of some run options follows the setters.
static void find_terminate_flag(void) {
  OrtRunOptions *options = NULL;
  status_free(ORT(CreateRunOptions, &options));
  const volatile unsigned char *bytes = (const unsigned char *)options;
  for (int i = 0; options && terminate_offset < 0 && i < MOST_OPTIONS_BYTES; i++) {
    status_free(ORT(RunOptionsUnsetTerminate, options));
    unsigned char unset = bytes[i];
    status_free(ORT(RunOptionsSetTerminate, options));
    if (unset == 0 && bytes[i] == 1) terminate_offset = i;
  }
  ort->ReleaseRunOptions(options);
}

static const bool *flag_of(const OrtRunOptions *options) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_terminate_flag);
  return options && terminate_offset >= 0 ? (const bool *)options + terminate_offset : NULL;
}

// -1 if it is no run's. The lock is held.
static int place_of(const Runs *runs, const bool *flag) {
  int place = runs->count - 1;
  while (place >= 0 && runs->flags[place] != flag) place--;
  return place;
}

static Status make_room(Runs *runs) {
  if (runs->count < runs->capacity) return OK;
  int capacity = 2 * runs->capacity + 1;
  const bool **flags = (const bool **)realloc((void *)runs->flags, capacity * sizeof *flags);
  if (!flags) return out_of_memory();
  runs->flags = flags, runs->capacity = capacity;
  return OK;
}

void runs_deinit(Runs *runs) { free((void *)runs->flags); }

Status run_begin(Runs *runs, const OrtRunOptions *options) {
  if (!runs->process) return OK;
  // Even on the CPU: a lock that another thread held at the fork would never open.
  TRY(check_not_forked(runs->process, "a session"));
  const bool *flag = flag_of(options);
  if (!flag) return OK;
  pthread_mutex_lock(&runs->lock);
  Status status = make_room(runs);
  if (!status) runs->flags[runs->count++] = flag;
  pthread_mutex_unlock(&runs->lock);
  return status;
}

void run_end(Runs *runs, const OrtRunOptions *options) {
  if (!runs->process) return;
  pthread_mutex_lock(&runs->lock);
  int place = place_of(runs, flag_of(options));
  if (place >= 0) runs->flags[place] = runs->flags[--runs->count];
  pthread_mutex_unlock(&runs->lock);
}

// A kernel's context refers to the flag in one of its first words, before any that may be unset.
const bool *runs_stop_flag(Runs *runs, const OrtKernelContext *context) {
  const bool *flag = NULL;
  pthread_mutex_lock(&runs->lock);
  for (size_t word = 0; !flag && runs->count && word < MOST_CONTEXT_WORDS; word++) {
    memcpy((void *)&flag, (const char *)context + word * sizeof flag, sizeof flag);
    if (place_of(runs, flag) < 0) flag = NULL;
  }
  pthread_mutex_unlock(&runs->lock);
  return flag;
}
