#include "cuda/pinned.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/arena.h"
#include "base/counters.h"

// Pinning costs about 0.3 ms a MiB, so slabs start small and double.
enum { ALIGNMENT = 256, FIRST_SLAB = 4 << 20, MOST_BYTES = 256 << 20, MOST_SLABS = 8 };

// It stands before each block.
typedef struct Block {
  _Alignas(ALIGNMENT) size_t bytes;  // with this header
  struct Block *next;                // the next free one of the slab, by address
} Block;

typedef struct {
  char *start;
  size_t bytes;
  Block *free;
} Slab;

static struct {
  pthread_mutex_t lock;
  _Atomic(const Gpu *) gpu;
  Slab slabs[MOST_SLABS];
  atomic_int count;  // slabs are only added
  size_t bytes;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER};

void pinned_enable(const Gpu *gpu) { pool.gpu = gpu; }

static Slab *slab_of(const void *memory, size_t bytes) {
  for (int i = 0; i < pool.count; i++) {
    size_t offset = (uintptr_t)memory - (uintptr_t)pool.slabs[i].start;
    if (offset < pool.slabs[i].bytes && bytes <= pool.slabs[i].bytes - offset)
      return &pool.slabs[i];
  }
  return NULL;
}

bool pinned_contains(const void *memory, size_t bytes) { return slab_of(memory, bytes); }

static Block *take(Slab *slab, size_t bytes) {
  for (Block **link = &slab->free, *block; (block = *link); link = &block->next) {
    if (block->bytes < bytes) continue;
    *link = block->next;
    if (block->bytes > bytes) {
      *link = (Block *)((char *)block + bytes);
      **link = (Block){block->bytes - bytes, block->next};
    }
    block->bytes = bytes;
    return block;
  }
  return NULL;
}

static Slab *add_slab(size_t block_bytes) {
  // Room for two: the caller often still holds the last result.
  size_t bytes = (size_t)min64(max64((int64_t)pool.bytes + FIRST_SLAB, 2 * (int64_t)block_bytes),
                               MOST_BYTES - (int64_t)pool.bytes);
  if (pool.count == MOST_SLABS || bytes < block_bytes) return NULL;
  void *start = NULL;
  Status status = gpu_enter(pool.gpu);
  if (!status) {
    status =
        CU(cuMemHostAlloc, &start, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    gpu_leave();
  }
  status_free(status);
  if (!start) return NULL;
  Slab *slab = &pool.slabs[pool.count];
  *slab = (Slab){start, bytes, start};
  *slab->free = (Block){.bytes = bytes};
  pool.bytes += bytes;
  counters.pinned_bytes += (int64_t)bytes;
  pool.count++;
  return slab;
}

void *pinned_allocate(size_t bytes) {
  if (bytes > SIZE_MAX / 2) return NULL;
  size_t whole = align_up(bytes + 1, ALIGNMENT) + sizeof(Block);
  Block *block = NULL;
  if (pool.gpu) {
    pthread_mutex_lock(&pool.lock);
    for (int i = 0; i < pool.count && !block; i++) block = take(&pool.slabs[i], whole);
    Slab *added = block ? NULL : add_slab(whole);
    if (added) block = take(added, whole);
    pthread_mutex_unlock(&pool.lock);
  }
  return block ? block + 1 : aligned_alloc(ALIGNMENT, whole - sizeof(Block));
}

static void join_next(Block *block) {
  if ((char *)block + block->bytes != (char *)block->next) return;
  *block = (Block){block->bytes + block->next->bytes, block->next->next};
}

void pinned_free(void *memory) {
  Slab *slab = slab_of(memory, 1);
  if (!slab) {
    free(memory);
    return;
  }
  Block *block = (Block *)memory - 1, *before = NULL, **link = &slab->free;
  pthread_mutex_lock(&pool.lock);
  for (; *link && *link < block; link = &before->next) before = *link;
  block->next = *link;
  *link = block;
  join_next(block);
  if (before) join_next(before);
  pthread_mutex_unlock(&pool.lock);
}
