#include "runtime/plan_cache.h"

#include <stdlib.h>

#include "base/stop.h"

// The share of `cache_limit_bytes` that one program's plans may take, and the least they get.
enum { PLAN_SHARE = 4, LEAST_PLAN_BYTES = 16 << 20 };

typedef struct PlanList PlanList;

Status plan_cache_init(PlanCache *cache) {
  cache->lock = cache->compiling = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  cache->lists = (PlanList **)calloc(cache->context.code.instructions.count, sizeof(PlanList *));
  return cache->lists ? OK : out_of_memory();
}

void plan_cache_deinit(PlanCache *cache) {
  for (int i = 0; cache->lists && i < cache->context.code.instructions.count; i++) {
    for (int j = 0; cache->lists[i] && j < cache->lists[i]->count; j++)
      plan_destroy(&cache->context, cache->lists[i]->plans[j]);
    free(cache->lists[i]);
  }
  free((void *)cache->lists);
}

// The oldest plan that fits wins, so that the same input keeps meeting the same plan.
static Status find(PlanCache *cache, Point point, const Slot *slots, Bindings *bindings,
                   Plan **out_plan) {
  Status status = OK;
  *out_plan = NULL;
  pthread_mutex_lock(&cache->lock);
  const PlanList *list = cache->lists[point.instruction];
  for (int i = 0; list && i < list->count && !*out_plan && !status; i++) {
    Plan *plan = list->plans[i];
    if (plan->start.saved != point.saved ||
        (status = bindings_reset(bindings, &plan->graph.symbols)))
      continue;
    if (!plan_bind(plan, slots, bindings) || !guards_hold(&plan->graph.symbols, bindings)) continue;
    plan->references++;
    plan->last_used = ++cache->clock;
    *out_plan = plan;
  }
  pthread_mutex_unlock(&cache->lock);
  return status;
}

// Drops the plan of these instructions that has gone unused the longest. Both locks are held.
static void evict(PlanCache *cache, int first, int end) {
  PlanList *home = NULL;
  int oldest = 0;
  for (int i = first; i < end; i++)
    for (int j = 0; cache->lists[i] && j < cache->lists[i]->count; j++)
      if (!home || cache->lists[i]->plans[j]->last_used < home->plans[oldest]->last_used)
        home = cache->lists[i], oldest = j;
  if (!home) return;
  Plan *plan = home->plans[oldest];
  for (home->count--; oldest < home->count; oldest++) home->plans[oldest] = home->plans[oldest + 1];
  cache->bytes -= plan->arena.bytes;
  if (!--plan->references) plan_destroy(&cache->context, plan);
}

static void insert(PlanCache *cache, Plan *plan) {
  int at = plan->start.instruction;
  size_t limit = (size_t)max64(cache->context.backend->options.cache_limit_bytes / PLAN_SHARE,
                               LEAST_PLAN_BYTES);
  pthread_mutex_lock(&cache->lock);
  plan->references = 1;
  if (!cache->lists[at]) cache->lists[at] = calloc(1, sizeof(PlanList));
  PlanList *list = cache->lists[at];
  if (list) {
    if (list->count == MAX_PLANS_PER_INSTRUCTION) evict(cache, at, at + 1);
    while (cache->bytes > limit) evict(cache, 0, cache->context.code.instructions.count);
    list->plans[list->count++] = plan;
    cache->bytes += plan->arena.bytes;
    plan->references++;
    plan->last_used = ++cache->clock;
  }
  pthread_mutex_unlock(&cache->lock);
}

static Status create(PlanCache *cache, Point point, const Slot *slots, const Device *device,
                     Bindings *bindings, Plan **out_plan) {
  Plan *plan;
  TRY(plan_create(&cache->context, point, slots, device, &plan));
  Status status = bindings_reset(bindings, &plan->graph.symbols);
  if (status) {
    plan_destroy(&cache->context, plan);
    return status;
  }
  plan_bind(plan, slots, bindings);
  insert(cache, *out_plan = plan);
  return OK;
}

Status plan_cache_acquire(PlanCache *cache, Point point, const Slot *slots, const Device *device,
                          Bindings *bindings, Plan **out_plan) {
  TRY(stop_check());
  TRY(find(cache, point, slots, bindings, out_plan));
  if (*out_plan) return OK;
  pthread_mutex_lock(&cache->compiling);
  Status status = find(cache, point, slots, bindings, out_plan);  // another thread may have made it
  if (!status && !*out_plan) status = create(cache, point, slots, device, bindings, out_plan);
  pthread_mutex_unlock(&cache->compiling);
  return status;
}

void plan_cache_release(PlanCache *cache, Plan *plan) {
  pthread_mutex_lock(&cache->lock);
  bool unused = !--plan->references;
  pthread_mutex_unlock(&cache->lock);
  if (!unused) return;
  pthread_mutex_lock(&cache->compiling);
  plan_destroy(&cache->context, plan);
  pthread_mutex_unlock(&cache->compiling);
}
