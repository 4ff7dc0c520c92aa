// Host memory for results. It is pinned while a capped pool has room, so that the GPU writes
// straight into the caller's array, and plain after that. Any thread may call these.
#pragma once

#include "cuda/driver.h"

// Until this is called, all memory is plain.
void pinned_enable(const Gpu *gpu);

void *pinned_allocate(size_t bytes);  // aligned to 64 bytes; NULL if there is no memory
void pinned_free(void *memory);
bool pinned_contains(const void *memory, size_t bytes);
