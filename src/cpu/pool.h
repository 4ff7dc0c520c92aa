// Memory on the host, counted against the session's limit. A frame keeps the blocks of its runs in
// a pool, as fresh pages cost more than most kernels.
#pragma once

#include "base/options.h"

// `device` is the one of MLX that may read the memory.
size_t host_room(const Options *options);
MUST_USE Status host_allocate(int device, const Options *options, size_t bytes, void **out_data);
void host_free(int device, void *data, size_t bytes);

typedef struct Block {
  void *allocation;
  char *data;  // on a cache line
  size_t bytes;
  int references;
  struct Block *next;
  struct Pool *pool;  // NULL for a caller's memory
} Block;

// A zeroed one is empty.
typedef struct Pool {
  Block *idle;  // the most recently used first
  Block **all;
  int count, capacity;
} Pool;

MUST_USE Status pool_take(Pool *pool, const Options *options, size_t bytes, Block **out_block);
// These accept NULL.
void block_retain(Block *block);
void block_release(Block *block);

void pool_reclaim(Pool *pool);                  // makes every block idle
void pool_trim(Pool *pool, size_t kept_bytes);  // frees idle blocks, the oldest first
void pool_deinit(Pool *pool);
