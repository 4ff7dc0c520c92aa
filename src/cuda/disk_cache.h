// Compiled kernels on disk, in a folder that only this user can write. It is bounded, and
// disposable: an entry that is missing, stale or damaged, or cannot be written, costs only time.
#pragma once

#include <stddef.h>

// What was stored for exactly this key, which the caller frees; or NULL.
void *disk_cache_load(const char *key, size_t *out_size);
void disk_cache_store(const char *key, const void *data, size_t size);
