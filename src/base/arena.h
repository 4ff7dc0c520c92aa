// A bump allocator that is released whole, and the escape that goes with it.
//
// Code that allocates only from an arena has nothing to clean up, so it reports an error by
// `arena_raise`, which unwinds to the innermost `arena_try` on that arena. This is how lowerings,
// IR builders, passes and code generators fail; they must hold no lock or heap memory.
// An arena belongs to one thread at a time. A zeroed one is empty.
#pragma once

#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

typedef struct Arena {
  struct ArenaBlock *blocks;
  char *next;
  size_t left;
  size_t bytes;  // held in all
  jmp_buf *handler;
  Status raised;
} Arena;

void arena_deinit(Arena *arena);

// Runs `body`, and returns what it raised.
MUST_USE Status arena_try(Arena *arena, void (*body)(void *context), void *context);
_Noreturn void arena_raise(Arena *arena, Status status);
// Raises `status` unless it is success.
void arena_check(Arena *arena, Status status);

// These return zeroed memory, aligned to 16 bytes, or raise.
void *arena_alloc(Arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
void *arena_copy(Arena *arena, const void *source, size_t size) __attribute__((returns_nonnull));
char *arena_format(Arena *arena, const char *format, ...) PRINTF(2, 3);
char *arena_format_va(Arena *arena, const char *format, va_list arguments);

#define NEW(arena, Type, count) ((Type *)arena_alloc(arena, (size_t)(count), sizeof(Type)))

// A growing array in an arena. A zeroed one is empty.
#define VEC(Type)        \
  struct {               \
    Type *items;         \
    int count, capacity; \
  }

void *vec_reserve(Arena *arena, void *items, int count, int *capacity, size_t size)
    __attribute__((returns_nonnull));

#define VEC_PUSH(arena, vec, ...)                                                                \
  do {                                                                                           \
    __typeof__(*(vec).items) pushed_ = __VA_ARGS__;                                              \
    (vec).items = vec_reserve(arena, (vec).items, (vec).count, &(vec).capacity, sizeof pushed_); \
    (vec).items[(vec).count++] = pushed_;                                                        \
  } while (0)

// `item` points at each element in turn.
#define FOR_EACH(item, vec)                                                                        \
  for (__typeof__(*(vec).items) *item = (vec).items; (item) && (item) < (vec).items + (vec).count; \
       (item)++)

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline size_t align_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// A growing string in an arena. `chars` is NULL until the first write.
typedef struct Text {
  Arena *arena;
  char *chars;
  size_t length, capacity;
} Text;

void text_add(Text *text, const char *format, ...) PRINTF(2, 3);
void text_add_va(Text *text, const char *format, va_list arguments);
static inline const char *text_chars(const Text *text) { return text->chars ? text->chars : ""; }
