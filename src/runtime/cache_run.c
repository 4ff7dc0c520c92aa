#include "runtime/cache_run.h"

#include <inttypes.h>
#include <string.h>

#include "runtime/cache_spans.h"

enum { WITNESS_BYTES = 64 };

typedef struct GroupRun {
  const CacheGroup *group;
  MirrorShape shape;
  int64_t capacity, new_rows;
  Spans spans;
  const char **pasts;
  uint64_t outputs;  // tells the buffers of the presents
  bool mirrors;
  Mirror *mirror;
} GroupRun;

static size_t row_offset(const GroupRun *r, int64_t rows, int64_t entry, int64_t lane,
                         int64_t row) {
  return ((entry * r->shape.lanes + lane) * rows + row) * r->shape.row_bytes;
}

static bool is_overwritten(const CacheRun *run, Memory past) {
  for (int i = 0; i < run->plan->results.count; i++)
    if (run->plan->results.items[i].output >= 0 && overlap(past, run->frame->results[i]->memory))
      return true;
  return false;
}

static void locate_caches(CacheRun *run, GroupRun *r) {
  r->pasts = NEW(&run->arena, const char *, r->shape.caches);
  r->mirrors = run->frame->backend->options.kv_cache == KV_CACHE_MIRROR;
  r->outputs = hash_word(0, r->capacity);
  for (int i = 0; i < r->shape.caches; i++) {
    const Cache *cache = &r->group->caches.items[i];
    Memory past = frame_input(run->frame, run->plan, cache->tensor)->memory;
    void *present = cache->result < 0 ? NULL : run->frame->results[cache->result]->memory.data;
    r->pasts[i] = past.data;
    r->outputs = hash_word(r->outputs, (uintptr_t)present) | 1;
    if (present == past.data) continue;
    r->mirrors = false;
    if (present && is_overwritten(run, past))
      r->pasts[i] = arena_copy(&run->arena, past.data, past.bytes);
  }
}

// A row of the last layer depends on every token before it. So one row shows whether the caller's
// buffers have come to hold another sequence, as when their memory is freed and allocated again.
static const char *witness_row(const GroupRun *r, int64_t entry, int64_t row) {
  return r->pasts[r->shape.caches - 1] + row_offset(r, r->capacity, entry, 0, row);
}

static uint32_t witness(const GroupRun *r, int64_t entry, int64_t row) {
  const char *bytes = witness_row(r, entry, row);
  return (uint32_t)hash_bytes(0, bytes, min64(r->shape.row_bytes, WITNESS_BYTES));
}

static bool is_blank(const GroupRun *r, int64_t entry, int64_t row) {
  const char *bytes = witness_row(r, entry, row);
  return !bytes[0] && !memcmp(bytes, bytes + 1, r->shape.row_bytes - 1);
}

static void note_valid(const GroupRun *r, int64_t entry, int64_t from, int64_t end) {
  r->mirror->valid[entry] = end;
  for (int64_t row = from; r->mirrors && row < end; row++)
    r->mirror->witnesses[entry * r->shape.rows + row] = witness(r, entry, row);
}

// How many of the rows that the span reads are in the window already.
static int64_t rows_held(CacheRun *run, const GroupRun *r, const Span *span) {
  int64_t entry = span->entry, held = min64(r->mirror->valid[entry], span->first);
  if (!r->mirrors || !held) return held;
  if (r->mirror->witnesses[entry * r->shape.rows + held - 1] != witness(r, entry, held - 1))
    return 0;
  if (held < span->first && r->group->total && is_blank(r, entry, held))
    arena_raise(
        &run->arena,
        fail(STATUS_INVALID,
             "the lengths skip row %" PRId64 " of the cache, which no run has written. With "
             "onnxruntime-genai, call get_logits() between generate_next_token() and "
             "append_tokens()",
             held));
  return held;
}

static Status copy_rows(const Device *device, RowCopy rows) {
  if (device->methods->copy_rows) return device->methods->copy_rows(device->frame, rows);
  for (size_t i = 0; i < rows.count; i++)
    TRY(device->methods->copy(device->frame, rows.to_device + i * rows.to_pitch,
                              (Memory){(char *)rows.from_host + i * rows.from_pitch, rows.bytes}));
  return OK;
}

// The same rows of neighbouring entries.
typedef struct {
  int64_t entry, entries, from, end;
} Upload;

static void upload(CacheRun *run, const GroupRun *r, Upload u) {
  size_t row_bytes = r->shape.row_bytes;
  for (int i = 0; u.entries && i < r->shape.caches; i++) {
    char *window = r->mirror->device + i * r->mirror->window_bytes;
    RowCopy rows = {window + row_offset(r, r->shape.rows, u.entry, 0, u.from),
                    r->pasts[i] + row_offset(r, r->capacity, u.entry, 0, u.from),
                    r->shape.rows * row_bytes,
                    r->capacity * row_bytes,
                    (u.end - u.from) * row_bytes,
                    u.entries * r->shape.lanes};
    arena_check(&run->arena, copy_rows(&run->frame->device, rows));
  }
}

// Neighbours of about the same length go together, each with the rows of the longest.
static void fill_windows(CacheRun *run, const GroupRun *r) {
  Upload waiting = {0};
  FOR_EACH (span, r->spans.all) {
    int64_t from = rows_held(run, r, span), end = span->first;
    if (from == end) continue;
    note_valid(r, span->entry, from, end);
    if (span->entry != waiting.entry + waiting.entries || from != waiting.from ||
        2 * min64(end, waiting.end) < max64(end, waiting.end)) {
      upload(run, r, waiting);
      waiting = (Upload){span->entry, 0, from};
    }
    waiting.entries++;
    waiting.end = max64(waiting.end, end);
  }
  upload(run, r, waiting);
}

static Memory places_of_new_rows(CacheRun *run, const GroupRun *r) {
  int64_t *places = NEW(&run->arena, int64_t, r->new_rows);
  FOR_EACH (span, r->spans.all)
    for (int64_t lane = 0, *next = places + span->place; lane < r->shape.lanes; lane++)
      for (int64_t i = 0; i < span->count; i++)
        *next++ = (span->entry * r->shape.lanes + lane) * r->shape.rows + span->first + i;
  return (Memory){places, r->new_rows * sizeof *places};
}

static void open_group(CacheRun *run, GroupRun *r) {
  const CacheGroup *group = r->group;
  Bindings *bindings = &run->frame->bindings;
  r->shape = (MirrorShape){group->caches.count, sym_eval(group->entries, bindings),
                           sym_eval(group->lanes, bindings), sym_eval(group->window_rows, bindings),
                           sym_eval(group->width, bindings) * dtype_size(group->dtype)};
  r->capacity = sym_eval(group->capacity, bindings);
  r->spans = find_spans(&run->arena, run->frame, run->plan, group);
  if (group->total)
    run->supplied[group->positions] =
        (Memory){(void *)r->spans.last_positions, r->shape.entries * sizeof(int64_t)};
  if (!r->shape.caches) return;
  r->new_rows = sym_eval(run->plan->supplied.items[group->places]->shape.dim[0], bindings);
  run->supplied[group->places] = places_of_new_rows(run, r);
  locate_caches(run, r);
  bool starts_anew = true;
  FOR_EACH (span, r->spans.all) starts_anew &= !span->first;
  arena_check(&run->arena, mirror_lease(run->frame->mirrors, group->node, r->shape,
                                        r->mirrors ? r->outputs : 0, starts_anew, &r->mirror));
  for (int i = 0; i < r->shape.caches; i++)
    run->supplied[group->caches.items[i].window] =
        (Memory){r->mirror->device + i * r->mirror->window_bytes,
                 row_offset(r, r->shape.rows, r->shape.entries, 0, 0), true};
  fill_windows(run, r);
}

typedef struct {
  CacheRun *run;
  GroupRun *group;
} Opening;

static void open_one(void *context) {
  open_group(((Opening *)context)->run, ((Opening *)context)->group);
}

static void open_all(void *context) {
  CacheRun *run = context;
  run->supplied = NEW(&run->arena, Memory, run->plan->supplied.count);
  run->groups = NEW(&run->arena, GroupRun, run->plan->cache_groups.count);
  for (int i = 0; i < run->plan->cache_groups.count; i++) {
    const CacheGroup *group = run->groups[i].group = &run->plan->cache_groups.items[i];
    Status status = arena_try(&run->arena, open_one, &(Opening){run, &run->groups[i]});
    arena_check(&run->arena, annotate(status, "%s", group->node->label));
  }
}

Status caches_open(CacheRun *run, Frame *frame, const Plan *plan) {
  *run = (CacheRun){frame, plan};
  return plan->cache_groups.count ? arena_try(&run->arena, open_all, run) : OK;
}

static Status put(const Device *device, Memory to, size_t offset, const char *from, size_t bytes) {
  if (to.on_device)
    return device->methods->copy(device->frame, (char *)to.data + offset,
                                 (Memory){(void *)from, bytes});
  memcpy((char *)to.data + offset, from, bytes);
  return OK;
}

static Status write_back(const CacheRun *run, const GroupRun *r, int index) {
  const Cache *cache = &r->group->caches.items[index];
  if (cache->result < 0) return OK;
  const Device *device = &run->frame->device;
  Memory present = run->frame->results[cache->result]->memory;
  if (present.data != r->pasts[index]) TRY(put(device, present, 0, r->pasts[index], present.bytes));
  const char *added = run->frame->results[cache->carrier]->memory.data;
  int64_t row_bytes = r->shape.row_bytes;
  FOR_EACH (span, r->spans.all)
    for (int64_t lane = 0; span->count && lane < r->shape.lanes; lane++) {
      int64_t place = cache->part * r->new_rows + span->place + lane * span->count;
      TRY(put(device, present, row_offset(r, r->capacity, span->entry, lane, span->first),
              added + place * row_bytes, span->count * row_bytes));
    }
  return OK;
}

Status caches_close(CacheRun *run, Status status) {
  for (int n = 0; run->groups && n < run->plan->cache_groups.count; n++) {
    const GroupRun *r = &run->groups[n];
    if (!r->mirror) continue;
    for (int i = 0; !status && i < r->shape.caches; i++) status = write_back(run, r, i);
    FOR_EACH (span, r->spans.all)
      if (!status && span->count)
        note_valid(r, span->entry, span->first, span->first + span->count);
    // Only host results make a run wait, and another frame may be the next to use the windows.
    Status checked = status ? run->frame->device.methods->finish(run->frame->device.frame) : OK;
    if (checked) status_free(status), status = checked;
    mirror_return(run->frame->mirrors, r->mirror, r->outputs, r->mirrors && !status);
  }
  arena_deinit(&run->arena);
  return status;
}
