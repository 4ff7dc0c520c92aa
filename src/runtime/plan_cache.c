#include "runtime/plan_cache.h"

#include <stdlib.h>

#include "base/stop.h"

// The share of `cache_limit_bytes` that one program's plans may take, and the least they get.
enum { PLAN_SHARE = 4, LEAST_PLAN_BYTES = 16 << 20 };

typedef struct Entry {
  Plan *plan;
  TAILQ_ENTRY(Entry) by_use;
} Entry;

typedef struct PlanList {
  Entry *entries[MAX_PLANS_PER_INSTRUCTION];  // in the order of their making
  int count;
} PlanList;

Status plan_cache_init(PlanCache *cache) {
  cache->lock = cache->compiling = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  TAILQ_INIT(&cache->by_use);
  cache->lists = (PlanList **)calloc(cache->context.code.instructions.count, sizeof(PlanList *));
  return cache->lists ? OK : out_of_memory();
}

void plan_cache_deinit(PlanCache *cache) {
  for (int i = 0; cache->lists && i < cache->context.code.instructions.count; i++) {
    for (int j = 0; cache->lists[i] && j < cache->lists[i]->count; j++) {
      plan_destroy(&cache->context, cache->lists[i]->entries[j]->plan);
      free(cache->lists[i]->entries[j]);
    }
    free(cache->lists[i]);
  }
  free((void *)cache->lists);
}

static void note_use(PlanCache *cache, Entry *entry) {
  entry->plan->references++;
  entry->plan->last_used = ++cache->clock;
  TAILQ_INSERT_TAIL(&cache->by_use, entry, by_use);
}

// The oldest plan that fits wins, so that the same input keeps meeting the same plan.
static Status find(PlanCache *cache, Point point, const Slot *slots, Bindings *bindings,
                   Plan **out_plan) {
  Status status = OK;
  *out_plan = NULL;
  pthread_mutex_lock(&cache->lock);
  const PlanList *list = cache->lists[point.instruction];
  for (int i = 0; list && i < list->count && !*out_plan && !status; i++) {
    Plan *plan = list->entries[i]->plan;
    if (plan->start.saved != point.saved ||
        (status = bindings_reset(bindings, &plan->graph.symbols)))
      continue;
    if (!plan_bind(plan, slots, bindings) || !guards_hold(&plan->graph.symbols, bindings)) continue;
    TAILQ_REMOVE(&cache->by_use, list->entries[i], by_use);
    note_use(cache, list->entries[i]);
    *out_plan = plan;
  }
  pthread_mutex_unlock(&cache->lock);
  return status;
}

// Drops the list's plan that has gone unused the longest. Both locks are held.
static void evict(PlanCache *cache, PlanList *list) {
  Entry **entries = list->entries;
  int oldest = 0;
  for (int i = 1; i < list->count; i++)
    if (entries[i]->plan->last_used < entries[oldest]->plan->last_used) oldest = i;
  Plan *plan = entries[oldest]->plan;
  TAILQ_REMOVE(&cache->by_use, entries[oldest], by_use);
  free(entries[oldest]);
  for (list->count--; oldest < list->count; oldest++) entries[oldest] = entries[oldest + 1];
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
  Entry *entry = list ? malloc(sizeof *entry) : NULL;
  if (entry) {
    if (list->count == MAX_PLANS_PER_INSTRUCTION) evict(cache, list);
    while (cache->bytes > limit)
      evict(cache, cache->lists[TAILQ_FIRST(&cache->by_use)->plan->start.instruction]);
    *entry = (Entry){plan};
    list->entries[list->count++] = entry;
    cache->bytes += plan->arena.bytes;
    note_use(cache, entry);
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
