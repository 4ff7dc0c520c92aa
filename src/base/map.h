// Hashing, and a map from byte strings to pointers that lives in an arena.
#pragma once

#include "base/arena.h"

uint64_t hash_word(uint64_t seed, uint64_t word);
uint64_t hash_bytes(uint64_t seed, const void *bytes, size_t size);

typedef struct Map {  // a zeroed one is empty
  struct MapEntry *entries;
  size_t count, capacity;
} Map;

void *map_get(const Map *map, const void *key, size_t size);

// The place of the value for `key`, which holds NULL if the key is new. The key is copied.
// The place is good until the next call on this map.
void **map_slot(Arena *arena, Map *map, const void *key, size_t size);
