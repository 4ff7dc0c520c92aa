#include "cuda/pinned.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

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
  char *copy;  // during a fork
} Slab;

static struct {
  pthread_mutex_t lock;
  _Atomic(const Gpu *) gpu;
  Slab slabs[MOST_SLABS];
  atomic_int count;  // slabs are only added
  size_t bytes;
  bool is_inherited;  // from the parent of a fork, and so out of use
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER};

// A fork shares pinned memory, so each process would see the other overwrite its results. The child
// gets a private copy of the blocks in use, at the same addresses.
static void copy_slabs(void) {
  pthread_mutex_lock(&pool.lock);
  for (Slab *slab = pool.slabs; !pool.is_inherited && slab < pool.slabs + pool.count; slab++) {
    slab->copy =
        mmap(NULL, slab->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    size_t from = 0;
    for (const Block *gap = slab->free; slab->copy != MAP_FAILED; gap = gap->next) {
      size_t to = gap ? (size_t)((const char *)gap - slab->start) : slab->bytes;
      memcpy(slab->copy + from, slab->start + from, to - from);
      if (!gap) break;
      from = to + gap->bytes;
    }
  }
}

static void drop_copies(void) {
  for (Slab *slab = pool.slabs; !pool.is_inherited && slab < pool.slabs + pool.count; slab++)
    if (slab->copy != MAP_FAILED) munmap(slab->copy, slab->bytes);
  pthread_mutex_unlock(&pool.lock);
}

static void adopt_copies(void) {
  for (Slab *slab = pool.slabs; !pool.is_inherited && slab < pool.slabs + pool.count; slab++)
    if (slab->copy != MAP_FAILED)
      mremap(slab->copy, slab->bytes, slab->bytes, MREMAP_MAYMOVE | MREMAP_FIXED, slab->start);
  pool.is_inherited = true;
  pthread_mutex_unlock(&pool.lock);
}

void pinned_enable(const Gpu *gpu) {
  if (!atomic_exchange(&pool.gpu, gpu)) pthread_atfork(copy_slabs, drop_copies, adopt_copies);
}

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
  if (pool.gpu && !pool.is_inherited) {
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
  if (pool.is_inherited) return;
  Block *block = (Block *)memory - 1, *before = NULL, **link = &slab->free;
  pthread_mutex_lock(&pool.lock);
  for (; *link && *link < block; link = &before->next) before = *link;
  block->next = *link;
  *link = block;
  join_next(block);
  if (before) join_next(before);
  pthread_mutex_unlock(&pool.lock);
}
