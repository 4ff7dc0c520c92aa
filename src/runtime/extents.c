#include "runtime/extents.h"

#include <stdlib.h>

typedef struct Extent Extent;

static int compare_starts(const void *left, const void *right) {
  const Extent *a = left, *b = right;
  return (a->start > b->start) - (a->start < b->start);
}

Status extents_set(Extents *extents, const Memory *memories, int count, bool with_host) {
  if (count != extents->count) {
    Extent *items = realloc(extents->items, (count + 1) * sizeof *items);
    if (!items) return out_of_memory();
    *extents = (Extents){items, count};
    for (int i = 0; i < count; i++) items[i].index = i;
  }
  Extent *items = extents->items;
  bool is_sorted = true;
  for (int i = 0; i < count; i++) {
    Memory memory = memories[items[i].index];
    if (!memory.on_device && !with_host) memory = (Memory){0};
    items[i].start = (uintptr_t)memory.data, items[i].end = items[i].start + memory.bytes;
    is_sorted &= !i || items[i - 1].start <= items[i].start;
  }
  if (!is_sorted) qsort(items, count, sizeof *items, compare_starts);
  for (int i = 0; i < count; i++)
    items[i].reach = i && items[i - 1].reach > items[i].end ? items[i - 1].reach : items[i].end;
  return OK;
}

bool extents_overlap(const Extents *extents, Memory memory, int own) {
  const Extent *items = extents->items;
  uintptr_t start = (uintptr_t)memory.data;
  int before = 0;  // how many start before its end
  for (int past = extents->count; before < past;) {
    int middle = before + (past - before) / 2;
    if (items[middle].start < start + memory.bytes) {
      before = middle + 1;
    } else {
      past = middle;
    }
  }
  for (int i = before - 1; i >= 0 && items[i].reach > start; i--)
    if (items[i].end > start && (items[i].index != own || items[i].start != start)) return true;
  return false;
}

void extents_deinit(Extents *extents) { free(extents->items); }
