#include "cpu/pool.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/counters.h"
#include "mlx/bridge.h"
#include "mlx/shared_memory.h"

enum { ALIGNMENT = 64, SMALLEST_BLOCK = 1024, MOST_WASTE = 4 };

// Past a container's limit, allocating succeeds and the kernel then kills the process.
static int64_t usable_bytes(void) {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  char text[32] = "";
  FILE *file = fopen("/sys/fs/cgroup/memory.max", "re");
  int64_t limit = file && fgets(text, sizeof text, file) ? strtoll(text, NULL, 10) : 0;
  if (file) fclose(file);
  return limit > 0 ? min64(limit, bytes) : bytes;
}

// The part of `counters.device_bytes` that is not on a separate GPU.
static _Atomic(int64_t) host_bytes;

size_t host_room(const Options *options) {
  static _Atomic(int64_t) installed;
  if (!installed) installed = usable_bytes();
  return (size_t)max64(
      min64(options->memory_limit_bytes - counters.device_bytes, installed - host_bytes), 0);
}

Status host_allocate(int device, const Options *options, size_t bytes, void **out_data) {
  size_t room = host_room(options);
  if (bytes > room)
    return fail(STATUS_NO_MEMORY, "%zu bytes are needed, and there is room for %zu", bytes, room);
  TRY(annotate(shared_allocate(device, options, bytes, out_data), "%zu bytes are needed", bytes));
  host_bytes += (int64_t)bytes;
  counters.device_bytes += (int64_t)bytes;
  counters_note_peak();
  return OK;
}

void host_free(int device, void *data, size_t bytes) {
  shared_free(device, data);
  host_bytes -= (int64_t)bytes;
  counters.device_bytes -= (int64_t)bytes;
}

static void discard(Pool *pool, Block **link) {
  Block *block = *link;
  *link = block->next;
  int i = 0;
  while (pool->all[i] != block) i++;
  pool->all[i] = pool->all[--pool->count];
  host_free(MLX_CPU, block->allocation, block->bytes + ALIGNMENT);
  free(block);
}

static Status add_block(Pool *pool, const Options *options, size_t bytes, Block **out_block) {
  if (pool->count == pool->capacity) {
    Block **all = (Block **)realloc((void *)pool->all, (2 * pool->count + 8) * sizeof(Block *));
    if (!all) return out_of_memory();
    pool->all = all, pool->capacity = 2 * pool->count + 8;
  }
  if (bytes + ALIGNMENT > host_room(options)) pool_trim(pool, 0);
  void *data;
  TRY(host_allocate(MLX_CPU, options, bytes + ALIGNMENT, &data));
  Block *block = malloc(sizeof *block);
  if (!block) {
    host_free(MLX_CPU, data, bytes + ALIGNMENT);
    return out_of_memory();
  }
  *block = (Block){data, (char *)data + -(uintptr_t)data % ALIGNMENT, bytes, 1, .pool = pool};
  *out_block = pool->all[pool->count++] = block;
  return OK;
}

Status pool_take(Pool *pool, const Options *options, size_t bytes, Block **out_block) {
  bytes = align_up(bytes, SMALLEST_BLOCK);
  Block **best = NULL, **outgrown = NULL;
  for (Block **link = &pool->idle; *link && !(best && (*best)->bytes == bytes);
       link = &(*link)->next) {
    size_t size = (*link)->bytes;
    if (size >= bytes && size / MOST_WASTE <= bytes && (!best || size < (*best)->bytes))
      best = link;
    if (size < bytes && (!outgrown || size > (*outgrown)->bytes)) outgrown = link;
  }
  if (!best) {
    if (outgrown && (*outgrown)->bytes >= bytes / MOST_WASTE) discard(pool, outgrown);
    return add_block(pool, options, bytes, out_block);
  }
  Block *block = *out_block = *best;
  *best = block->next;
  block->references = 1;
  return OK;
}

void block_retain(Block *block) {
  if (block) block->references++;
}

void block_release(Block *block) {
  if (!block || --block->references || !block->pool) return;
  block->next = block->pool->idle;
  block->pool->idle = block;
}

void pool_reclaim(Pool *pool) {
  for (int i = 0; i < pool->count; i++)
    while (pool->all[i]->references) block_release(pool->all[i]);
}

void pool_trim(Pool *pool, size_t kept_bytes) {
  for (Block **link = &pool->idle; *link;) {
    if ((*link)->bytes > kept_bytes) {
      discard(pool, link);
      continue;
    }
    kept_bytes -= (*link)->bytes;
    link = &(*link)->next;
  }
}

void pool_deinit(Pool *pool) {
  pool_trim(pool, 0);
  free((void *)pool->all);
}
