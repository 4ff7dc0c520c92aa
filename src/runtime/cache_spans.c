#include "runtime/cache_spans.h"

#include "ir/build.h"
#include "runtime/host_values.h"

// The device cannot check these lengths, as it is not told the real total.
static Spans dense_spans(Arena *arena, Frame *frame, const Plan *plan, const CacheGroup *group) {
  Bindings *bindings = &frame->bindings;
  Spans spans = {.last_positions = host_value(arena, frame, plan, group->last_positions)};
  int64_t total = sym_eval(group->total, bindings), tokens = sym_eval(group->tokens, bindings);
  int64_t lanes = sym_eval(group->lanes, bindings), entries = sym_eval(group->entries, bindings);
  for (int64_t entry = 0; entry < entries; entry++) {
    int64_t length = spans.last_positions[entry] + 1, first = tokens == total ? 0 : length - tokens;
    if (length < 0 || length > total)
      arena_raise(arena, check_failure("seqlens_k + 1 is negative or above total_sequence_length",
                                       length, total));
    if (first < 0)
      arena_raise(arena, check_failure("the past length that seqlens_k implies is not in the cache",
                                       first, total - tokens));
    VEC_PUSH(arena, spans.all, {entry, first, tokens, entry * lanes * tokens});
  }
  return spans;
}

// What is out of range gets no span. The device reports it.
static Spans paged_spans(Arena *arena, Frame *frame, const Plan *plan, const CacheGroup *group) {
  Bindings *bindings = &frame->bindings;
  const int64_t *bounds = host_value(arena, frame, plan, group->bounds);
  const int64_t *pasts = host_value(arena, frame, plan, group->past_lengths);
  const int64_t *table = host_value(arena, frame, plan, group->block_table);
  int64_t sizes[MAX_RANK], tokens = sym_eval(group->tokens, bindings);
  int64_t blocks = sym_eval(group->entries, bindings), rows = sym_eval(group->capacity, bindings);
  shape_eval(&group->block_table->shape, bindings, sizes);
  Spans spans = {0};
  for (int64_t n = 0; n < sizes[0]; n++) {
    if (bounds[n] < 0 || bounds[n + 1] <= bounds[n] || bounds[n + 1] > tokens || pasts[n] < 0)
      continue;
    int64_t length = pasts[n] + bounds[n + 1] - bounds[n];
    for (int64_t i = 0; i < min64(sizes[1], ceil_div(length, rows)); i++) {
      int64_t block = table[n * sizes[1] + i], start = i * rows;
      int64_t first = max64(0, min64(pasts[n] - start, rows));
      if (block < 0 || block >= blocks) continue;
      VEC_PUSH(arena, spans.all,
               {block, first, min64(length - start, rows) - first,
                bounds[n] + max64(0, start + first - pasts[n])});
    }
  }
  return spans;
}

Spans find_spans(Arena *arena, Frame *frame, const Plan *plan, const CacheGroup *group) {
  return (group->total ? dense_spans : paged_spans)(arena, frame, plan, group);
}
