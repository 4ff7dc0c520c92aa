// The memory of a run's arguments in the order of its addresses, to find what a result overlaps.
// That order seldom changes from run to run, so it is kept and only checked.
#pragma once

#include "runtime/backend.h"

typedef struct Extents {
  struct Extent {
    uintptr_t start, end;
    uintptr_t reach;  // the furthest end of this one and those before it
    int index;
  } * items;
  int count;
} Extents;

// Memory on the host is left out unless `with_host`.
MUST_USE Status extents_set(Extents *extents, const Memory *memories, int count, bool with_host);
// Whether `memory` overlaps any of them. That of index `own` does not count if both start together.
bool extents_overlap(const Extents *extents, Memory memory, int own);
void extents_deinit(Extents *extents);
