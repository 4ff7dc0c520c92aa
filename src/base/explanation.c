#include "base/explanation.h"

#include "base/arena.h"
#include "onnxruntime_ep_mlx.h"

static _Thread_local struct Notes {
  bool is_open;
  Arena arena;
  VEC(OrtMlxDeclined) declined;
  VEC(OrtMlxKernel) kernels;
  OrtMlxExplanation shown;
} notes;

void ort_mlx_explain_end(void) {
  arena_deinit(&notes.arena);
  notes = (struct Notes){0};
}

const OrtMlxExplanation *ort_mlx_explain_begin(void) {
  ort_mlx_explain_end();
  notes.is_open = true;
  return &notes.shown;
}

bool explain_is_open(void) { return notes.is_open; }

static const char *kept(const char *text) { return arena_format(&notes.arena, "%s", text); }

static void add_declined(void *context) {
  const OrtMlxDeclined *it = context;
  VEC_PUSH(&notes.arena, notes.declined, {kept(it->node), kept(it->op), kept(it->reason)});
  notes.shown.declined = notes.declined.items;
  notes.shown.declined_count = notes.declined.count;
}

static void add_kernel(void *context) {
  const OrtMlxKernel *it = context;
  VEC_PUSH(&notes.arena, notes.kernels, {kept(it->name), kept(it->origin)});
  notes.shown.kernels = notes.kernels.items;
  notes.shown.kernel_count = notes.kernels.count;
}

static void note(void (*add)(void *item), void *item) {
  Status status = notes.is_open ? arena_try(&notes.arena, add, item) : OK;
  notes.shown.is_incomplete |= status != OK;
  status_free(status);
}

void explain_new_offer(void) { notes.shown.declined_count = notes.declined.count = 0; }

void explain_declined(const char *node, const char *op, const char *reason) {
  note(add_declined, &(OrtMlxDeclined){node, op, reason});
}

void explain_partition(int64_t nodes) {
  notes.shown.partitions += notes.is_open;
  notes.shown.claimed += notes.is_open ? nodes : 0;
}

void explain_kernel(const char *name, const char *origin) {
  note(add_kernel, &(OrtMlxKernel){name, origin ? origin : ""});
}
