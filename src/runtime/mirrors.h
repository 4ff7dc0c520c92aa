// The device memory of a program's cache windows (caches.h), and what it is known to hold.
// Any thread may call these; a mirror belongs to one run from its lease to its return.
#pragma once

#include <pthread.h>

#include "runtime/backend.h"

typedef struct MirrorShape {
  int64_t caches, entries, lanes, rows, row_bytes;
} MirrorShape;

typedef struct Mirror {
  const void *site;  // the group of caches that it is for
  MirrorShape shape;
  char *device;         // the windows, `window_bytes` apart
  size_t window_bytes;  // with padding
  uint64_t owner;       // tells the caller's buffers whose rows it holds; 0 for none
  int64_t *valid;       // for each entry, how many of its first rows are as in those buffers
  uint32_t *witnesses;  // for each of its rows, a hash of what the last cache holds there
  bool is_leased;
  uint64_t last_used;
  struct Mirror *next;
} Mirror;

typedef struct Mirrors {
  Backend *backend;
  pthread_mutex_t lock;
  Mirror *first;
  uint64_t clock;
} Mirrors;

// The owner's mirror, or one with no valid rows. `starts_anew` says that the run needs no past.
MUST_USE Status mirror_lease(Mirrors *mirrors, const void *site, MirrorShape shape, uint64_t owner,
                             bool starts_anew, Mirror **out_mirror);
// The run has written to the buffers `written`. With `keeps`, the mirror holds their rows.
void mirror_return(Mirrors *mirrors, Mirror *mirror, uint64_t written, bool keeps);
void mirrors_drop_idle(Mirrors *mirrors);  // all that are not leased
