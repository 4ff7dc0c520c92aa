// Nothing tells us when a caller is done with a cache. So a new sequence takes over the mirror that
// has been idle the longest, and mirrors are added only for sequences that prove to be alive.
// Losing a mirror costs one upload, as the caller's buffers are always complete.
#include "runtime/mirrors.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_PER_SITE = 16, MOST_IDLE_LEASES = 1024, WINDOW_ALIGNMENT = 256 };

static void empty(Backend *backend, Mirror *mirror) {
  if (mirror->device)
    backend->methods->weight_destroy(backend, mirror->device,
                                     mirror->shape.caches * mirror->window_bytes);
  free(mirror->valid);
  free(mirror->witnesses);
  *mirror = (Mirror){mirror->site, .is_leased = mirror->is_leased, .next = mirror->next};
}

static void drop_idle(Mirrors *mirrors, uint64_t least_leases) {
  for (Mirror **link = &mirrors->first, *mirror; (mirror = *link);) {
    if (mirror->is_leased || mirrors->clock - mirror->last_used < least_leases) {
      link = &mirror->next;
      continue;
    }
    *link = mirror->next;
    empty(mirrors->backend, mirror);
    free(mirror);
  }
}

void mirrors_drop_idle(Mirrors *mirrors) {
  pthread_mutex_lock(&mirrors->lock);
  drop_idle(mirrors, 0);
  pthread_mutex_unlock(&mirrors->lock);
}

// NULL if a new one is called for.
static Mirror *choose(const Mirrors *mirrors, const void *site, uint64_t owner, bool starts_anew) {
  Mirror *oldest = NULL, *vacant = NULL;
  int count = 0;
  for (Mirror *each = mirrors->first; each; each = each->next) {
    count += each->site == site;
    if (each->site != site || each->is_leased) continue;
    if (each->owner == owner) return each;
    if (!each->owner) vacant = each;
    if (!oldest || each->last_used < oldest->last_used) oldest = each;
  }
  return vacant ? vacant : starts_anew || count >= MOST_PER_SITE ? oldest : NULL;
}

// The analyzer forgets that a leased mirror is never dropped, and that no shape is all zeros.
// NOLINTBEGIN(clang-analyzer-unix.Malloc,clang-analyzer-core.NonNullParamChecker)
static Status furnish(Mirrors *mirrors, Mirror *mirror, MirrorShape shape) {
  Backend *backend = mirrors->backend;
  empty(backend, mirror);
  mirror->valid = calloc(shape.entries, sizeof *mirror->valid);
  mirror->witnesses = calloc(shape.entries * shape.rows, sizeof *mirror->witnesses);
  if (!mirror->valid || !mirror->witnesses) return out_of_memory();
  size_t window_bytes =
      align_up(shape.entries * shape.lanes * shape.rows * shape.row_bytes, WINDOW_ALIGNMENT);
  void *device = NULL;
  Status status = backend->methods->weight_create(backend, shape.caches * window_bytes, &device);
  if (status) {
    status_free(status);
    drop_idle(mirrors, 0);
    TRY(backend->methods->weight_create(backend, shape.caches * window_bytes, &device));
  }
  mirror->device = device;
  mirror->window_bytes = window_bytes;
  mirror->shape = shape;
  return OK;
}

static Status lease(Mirrors *mirrors, const void *site, MirrorShape shape, uint64_t owner,
                    bool starts_anew, Mirror **out_mirror) {
  Mirror *mirror = choose(mirrors, site, owner, starts_anew);
  if (!mirror) {
    if (!(mirror = malloc(sizeof *mirror))) return out_of_memory();
    *mirror = (Mirror){site, .next = mirrors->first};
    mirrors->first = mirror;
  }
  mirror->is_leased = true;
  Status status =
      memcmp(&mirror->shape, &shape, sizeof shape) != 0 ? furnish(mirrors, mirror, shape) : OK;
  mirror->last_used = ++mirrors->clock;
  mirror->is_leased = !status;
  TRY(status);
  if (!owner || mirror->owner != owner)
    memset(mirror->valid, 0, shape.entries * sizeof *mirror->valid);
  drop_idle(mirrors, MOST_IDLE_LEASES);
  *out_mirror = mirror;
  return OK;
}
// NOLINTEND(clang-analyzer-unix.Malloc,clang-analyzer-core.NonNullParamChecker)

Status mirror_lease(Mirrors *mirrors, const void *site, MirrorShape shape, uint64_t owner,
                    bool starts_anew, Mirror **out_mirror) {
  pthread_mutex_lock(&mirrors->lock);
  Status status = lease(mirrors, site, shape, owner, starts_anew, out_mirror);
  pthread_mutex_unlock(&mirrors->lock);
  return status;
}

void mirror_return(Mirrors *mirrors, Mirror *mirror, uint64_t written, bool keeps) {
  pthread_mutex_lock(&mirrors->lock);
  for (Mirror *each = mirrors->first; each; each = each->next)
    if (!each->is_leased && each->owner == written) each->owner = 0;
  mirror->owner = keeps ? written : 0;
  mirror->is_leased = false;
  pthread_mutex_unlock(&mirrors->lock);
}
