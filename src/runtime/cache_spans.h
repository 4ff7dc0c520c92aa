// Which rows of a group of caches (caches.h) one run reads and writes.
#pragma once

#include "runtime/frame.h"

// In each lane of `entry`, the rows below `first` are read, and the next `count` are written.
typedef struct Span {
  int64_t entry, first, count;
  int64_t place;  // of its first new row, among all of the run; the lanes follow one another
} Span;

typedef struct Spans {
  VEC(Span) all;
  const int64_t *last_positions;  // if the group has them
} Spans;

// Every span lies inside the group's windows. Raises on `arena`, which holds the result.
Spans find_spans(Arena *arena, Frame *frame, const Plan *plan, const CacheGroup *group);
