// The plans of one program, bounded in number and in memory. Any thread may call these.
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "runtime/plan.h"

enum { MAX_PLANS_PER_INSTRUCTION = 48 };

typedef struct PlanCache {
  PlanContext context;
  pthread_mutex_t lock;        // of the lists and counts
  pthread_mutex_t compiling;   // taken first; held while a plan is created or destroyed
  struct PlanList **lists;     // by instruction
  TAILQ_HEAD(, Entry) by_use;  // from the one that has gone unused the longest
  size_t bytes;
  uint64_t clock;
} PlanCache;

// The caller sets up `context` first.
MUST_USE Status plan_cache_init(PlanCache *cache);
void plan_cache_deinit(PlanCache *cache);  // also after a failed init, or on a zeroed one

// A plan for the values in `slots`, found or made, with `bindings` set for it. Release it after
// use.
MUST_USE Status plan_cache_acquire(PlanCache *cache, Point point, const Slot *slots,
                                   const Device *device, Bindings *bindings, Plan **out_plan);
void plan_cache_release(PlanCache *cache, Plan *plan);
