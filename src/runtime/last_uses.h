// Finds the step after which a back end may let each value go, as it walks its steps backwards.
#pragma once

#include "base/arena.h"

typedef VEC(int) ValueList;

typedef struct LastUses {
  Arena *arena;
  bool *is_needed;  // by value: whether a result or a later step needs it
} LastUses;

// Values are numbered below `value_count`.
static inline LastUses last_uses_begin(Arena *arena, int value_count, const int *results,
                                       int result_count) {
  LastUses uses = {arena, NEW(arena, bool, value_count)};
  for (int i = 0; i < result_count; i++) uses.is_needed[results[i]] = true;
  return uses;
}

// A step gives or takes `value`, which joins its `finished` ones unless something later needs it.
static inline void last_uses_note(LastUses uses, int value, ValueList *finished) {
  if (!uses.is_needed[value]) VEC_PUSH(uses.arena, *finished, value);
  uses.is_needed[value] = true;
}
