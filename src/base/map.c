#include "base/map.h"

#include <string.h>

struct MapEntry {
  uint64_t hash;
  const void *key;
  size_t size;
  void *value;
};

uint64_t hash_word(uint64_t seed, uint64_t word) {
  uint64_t mixed = (seed ^ word) * 0x9E3779B97F4A7C15U + seed;
  mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93U;
  return mixed ^ mixed >> 29;
}

uint64_t hash_bytes(uint64_t seed, const void *bytes, size_t size) {
  uint64_t hash = hash_word(seed, size + 1);
  for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
    uint64_t word = 0;
    memcpy(&word, (const char *)bytes + at, size - at < sizeof word ? size - at : sizeof word);
    hash = hash_word(hash, word);
  }
  return hash;
}

static struct MapEntry *probe(const Map *map, uint64_t hash, const void *key, size_t size) {
  for (size_t at = hash;; at++) {
    struct MapEntry *entry = &map->entries[at & (map->capacity - 1)];
    if (!entry->key) return entry;
    if (entry->hash == hash && entry->size == size && !memcmp(entry->key, key, size)) return entry;
  }
}

void *map_get(const Map *map, const void *key, size_t size) {
  return map->count ? probe(map, hash_bytes(0, key, size), key, size)->value : NULL;
}

static void grow(Arena *arena, Map *map) {
  Map grown = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : 16};
  grown.entries = NEW(arena, struct MapEntry, grown.capacity);
  for (size_t i = 0; i < map->capacity; i++) {
    const struct MapEntry *entry = &map->entries[i];
    if (entry->key) *probe(&grown, entry->hash, entry->key, entry->size) = *entry;
  }
  *map = grown;
}

void **map_slot(Arena *arena, Map *map, const void *key, size_t size) {
  if (4 * map->count >= 3 * map->capacity) grow(arena, map);
  uint64_t hash = hash_bytes(0, key, size);
  struct MapEntry *entry = probe(map, hash, key, size);
  if (!entry->key) {
    *entry = (struct MapEntry){hash, arena_copy(arena, key, size), size, NULL};
    map->count++;
  }
  return &entry->value;
}
