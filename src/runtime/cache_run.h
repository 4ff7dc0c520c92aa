// Moves rows between a caller's caches and their windows (caches.h), around one run of a plan.
#pragma once

#include "runtime/frame.h"

typedef struct CacheRun {
  Frame *frame;
  const Plan *plan;
  Arena arena;
  Memory *supplied;  // for each of the plan's supplied arguments
  struct GroupRun *groups;
} CacheRun;

// Fills the windows. The frame's results must have their memory, apart from the windows themselves.
MUST_USE Status caches_open(CacheRun *run, Frame *frame, const Plan *plan);
// Writes the new rows back, unless `status` says that the run has failed. It follows every
// `caches_open`, and passes a failure on.
MUST_USE Status caches_close(CacheRun *run, Status status);
