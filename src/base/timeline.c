#include "base/timeline.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MOST_BYTES = 64 << 20, MOST_TEXT = 1000 };

void timeline_deinit(Timeline *timeline) { arena_deinit(&timeline->arena); }

int64_t timeline_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

typedef struct {
  Timeline *timeline;
  Event event;
} Addition;

static void add_copy(void *context) {
  const Addition *addition = context;
  Arena *arena = &addition->timeline->arena;
  Event *event = arena_copy(arena, &addition->event, sizeof *event);
  event->name = arena_format(arena, "%.*s", MOST_TEXT, event->name);
  for (int i = 0; i < MAX_EVENT_ARGS; i++)
    if (event->args[i].text)
      event->args[i].text = arena_format(arena, "%.*s", MOST_TEXT, event->args[i].text);
  VEC_PUSH(arena, addition->timeline->events, event);
}

void timeline_add(Timeline *timeline, Event event) {
  static atomic_int threads;
  static _Thread_local int thread;
  if (!timeline_is_on(timeline)) return;
  if (!thread) thread = ++threads;
  event.thread = thread;
  pthread_mutex_lock(&timeline->lock);
  Status status = timeline->arena.bytes < MOST_BYTES
                      ? arena_try(&timeline->arena, add_copy, &(Addition){timeline, event})
                      : out_of_memory();
  timeline->dropped += status != OK;
  pthread_mutex_unlock(&timeline->lock);
  status_free(status);
}

void span_end(Timeline *timeline, const char *name, int64_t start) {
  if (start)
    timeline_add(timeline, (Event){EVENT_SPAN, "mlx", name, start, timeline_now() - start});
}

void timeline_count(Timeline *timeline, const char *name, int64_t value) {
  if (timeline_is_on(timeline))
    timeline_add(timeline, (Event){EVENT_COUNTER, "mlx", name, timeline_now(),
                                   .args = {{"value", .number = value}}});
}

// The length of the well-formed UTF-8 sequence of several bytes at `at`, or 0.
static int sequence_length(const unsigned char *at) {
  int length = at[0] >= 0xF5 || at[0] < 0xC2 ? 0 : at[0] >= 0xF0 ? 4 : at[0] >= 0xE0 ? 3 : 2;
  int lowest = at[0] == 0xE0 ? 0xA0 : at[0] == 0xF0 ? 0x90 : 0x80;
  int highest = at[0] == 0xED ? 0x9F : at[0] == 0xF4 ? 0x8F : 0xBF;
  for (int i = 1; i < length; i++, lowest = 0x80, highest = 0xBF)
    if (at[i] < lowest || at[i] > highest) return 0;
  return length;
}

// A model's names may hold any bytes.
static void write_string(FILE *file, const char *text) {
  fputc('"', file);
  for (const unsigned char *at = (const unsigned char *)text; *at;) {
    int length = *at >= ' ' && *at < 0x7F && *at != '"' && *at != '\\' ? 1 : sequence_length(at);
    if (length) fwrite(at, 1, length, file);
    if (!length) fprintf(file, "\\u%04x", *at < 0x80 ? *at : 0xFFFD);
    at += length ? length : 1;
  }
  fputc('"', file);
}

// In microseconds, and without %f, which follows the host's locale.
static void write_time(FILE *file, const char *key, int64_t time) {
  fprintf(file, ",\"%s\":%" PRId64 ".%03d", key, time / 1000, (int)(time % 1000));
}

static void write_event(FILE *file, const Event *event) {
  fprintf(file, "{\"ph\":\"%c\",\"cat\":\"%s\",\"pid\":%d,\"tid\":%d,\"name\":", event->kind,
          event->category, (int)getpid(), event->thread);
  write_string(file, event->name);
  write_time(file, "ts", event->start);
  if (event->kind == EVENT_SPAN) write_time(file, "dur", event->duration);
  fputs(",\"args\":{", file);
  for (int i = 0; i < MAX_EVENT_ARGS && event->args[i].key; i++) {
    fprintf(file, "%s\"%s\":", i ? "," : "", event->args[i].key);
    if (event->args[i].text) write_string(file, event->args[i].text);
    if (!event->args[i].text) fprintf(file, "%" PRId64, event->args[i].number);
  }
  fputs("}}", file);
}

Status timeline_write(const Timeline *timeline, const char *path) {
  FILE *file = fopen(path, "we");
  if (!file) return fail(STATUS_INVALID, "cannot write %s: %s", path, strerror(errno));
  fputc('[', file);
  write_event(file, &(Event){EVENT_INSTANT, "mlx", "mlx.end", timeline_now(),
                             .args = {{"dropped_events", .number = timeline->dropped}}});
  FOR_EACH (event, timeline->events) {
    fputs(",\n", file);
    write_event(file, *event);
  }
  fputs("]\n", file);
  bool failed = ferror(file);
  return fclose(file) || failed ? fail(STATUS_INVALID, "cannot write %s: %s", path, strerror(errno))
                                : OK;
}
