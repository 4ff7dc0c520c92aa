#include "base/trace_file.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ENDING "]\n"

struct TraceFile {
  char path[PATH_MAX];  // absolute, as the host may change its folder
  pid_t process;
  int users;
  bool has_events;
  TraceFile *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TraceFile *open_files;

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

static void resolve(const char *path, char *out_path) {
  if (!realpath(path, out_path)) snprintf(out_path, PATH_MAX, "%s", path);
}

static Status join_or_create(const char *path, TraceFile **out_file) {
  TraceFile wanted = {.process = getpid(), .next = open_files};
  resolve(path, wanted.path);
  for (*out_file = open_files; *out_file; *out_file = (*out_file)->next)
    if ((*out_file)->process == wanted.process && !strcmp((*out_file)->path, wanted.path))
      return OK;
  FILE *stream = fopen(path, "we");
  if (stream) fputs("[" ENDING, stream);
  if (!stream || fclose(stream))
    return fail(STATUS_INVALID, "cannot write %s: %s", path, strerror(errno));
  resolve(path, wanted.path);
  if (!(*out_file = malloc(sizeof wanted))) return out_of_memory();
  *(open_files = *out_file) = wanted;
  return OK;
}

Status trace_file_open(const char *path, TraceFile **out_file) {
  pthread_mutex_lock(&lock);
  Status status = join_or_create(path, out_file);
  if (!status) (*out_file)->users++;
  pthread_mutex_unlock(&lock);
  return status;
}

// A file that has gone meanwhile, or a pipe, gets a new array.
static void append(const TraceFile *file, const Timeline *timeline) {
  FILE *stream = fopen(file->path, file->has_events ? "r+e" : "we");
  bool continues = stream && !fseek(stream, -(long)strlen(ENDING), SEEK_END);
  if (!stream && !(stream = fopen(file->path, "we"))) return;
  fputs(continues ? ",\n" : "[", stream);
  write_event(stream, &(Event){EVENT_INSTANT, "mlx", "mlx.end", timeline_now(),
                               .args = {{"dropped_events", .number = timeline->dropped}}});
  FOR_EACH (event, timeline->events) {
    fputs(",\n", stream);
    write_event(stream, *event);
  }
  fputs(ENDING, stream);
  fclose(stream);
}

void trace_file_close(TraceFile *file, const Timeline *timeline) {
  if (file->process != getpid()) return;  // the child of a fork leaves it to the parent
  pthread_mutex_lock(&lock);
  append(file, timeline);
  file->has_events = true;
  if (!--file->users) {
    TraceFile **link = &open_files;
    while (*link != file) link = &(*link)->next;
    *link = file->next;
    free(file);
  }
  pthread_mutex_unlock(&lock);
}
