#include "base/arena.h"

#include <assert.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 16, SMALLEST_BLOCK = 4 << 10, LARGEST_BLOCK = 1 << 20 };

struct ArenaBlock {
  _Alignas(ALIGNMENT) struct ArenaBlock *previous;
};

void arena_deinit(Arena *arena) {
  for (struct ArenaBlock *block = arena->blocks, *previous; block; block = previous) {
    previous = block->previous;
    free(block);
  }
  *arena = (Arena){0};
}

Status arena_try(Arena *arena, void (*body)(void *context), void *context) {
  jmp_buf handler;
  jmp_buf *outer = arena->handler;
  arena->handler = &handler;
  if (!_setjmp(handler)) body(context);
  Status raised = arena->raised;
  arena->raised = OK;
  arena->handler = outer;
  return raised;
}

void arena_raise(Arena *arena, Status status) {
  assert(arena->handler && "arena code runs under arena_try");
  arena->raised = status;
  _longjmp(*arena->handler, 1);
}

void arena_check(Arena *arena, Status status) {
  if (status) arena_raise(arena, status);
}

void *arena_alloc(Arena *arena, size_t count, size_t size) {
  size_t bytes;
  if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 4)
    arena_raise(arena, out_of_memory());
  bytes = align_up(bytes ? bytes : 1, ALIGNMENT);
  if (bytes > arena->left) {
    size_t room =
        max64((int64_t)bytes, min64((int64_t)arena->bytes + SMALLEST_BLOCK, LARGEST_BLOCK));
    struct ArenaBlock *block = calloc(1, sizeof *block + room);
    if (!block) arena_raise(arena, out_of_memory());
    block->previous = arena->blocks;
    arena->blocks = block;
    arena->bytes += room;
    if (room == bytes) return block + 1;
    arena->next = (char *)(block + 1);
    arena->left = room;
  }
  void *memory = arena->next;
  arena->next += bytes;
  arena->left -= bytes;
  return memory;
}

void *arena_copy(Arena *arena, const void *source, size_t size) {
  void *copy = arena_alloc(arena, size, 1);
  return size ? memcpy(copy, source, size) : copy;
}

char *arena_format_va(Arena *arena, const char *format, va_list arguments) {
  Text text = {.arena = arena};
  text_add_va(&text, format, arguments);
  return text.chars;
}

char *arena_format(Arena *arena, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char *chars = arena_format_va(arena, format, arguments);
  va_end(arguments);
  return chars;
}

void *vec_reserve(Arena *arena, void *items, int count, int *capacity, size_t size) {
  if (items && count < *capacity) return items;
  if (count > INT_MAX / 2) arena_raise(arena, out_of_memory());
  int room = count ? 2 * count : 4;
  void *grown = arena_alloc(arena, room, size);
  *capacity = room;
  return items ? memcpy(grown, items, count * size) : grown;
}

void text_add_va(Text *text, const char *format, va_list arguments) {
  va_list measured;
  va_copy(measured, arguments);
  size_t added = (size_t)vsnprintf(NULL, 0, format, measured);
  va_end(measured);
  if (text->length + added >= text->capacity) {
    text->capacity = 2 * text->length + added + 1;
    text->chars = memcpy(NEW(text->arena, char, text->capacity), text_chars(text), text->length);
  }
  vsnprintf(text->chars + text->length, added + 1, format, arguments);
  text->length += added;
}

void text_add(Text *text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  text_add_va(text, format, arguments);
  va_end(arguments);
}
