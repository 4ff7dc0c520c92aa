// The functions of onnxruntime_ep_mlx.h that describe the library and its choice of device.
#include <stdio.h>

#include "base/counters.h"
#include "ep/selection.h"
#include "onnx/registry.h"
#include "onnxruntime_ep_mlx.h"

#define SET_TEXT(field, text) snprintf(field, sizeof(field), "%s", text)

const char *ort_mlx_version(void) { return PROJECT_VERSION; }

typedef struct {
  Arena arena;
  const char *const *names, *const *values;
  size_t count;
  Options *options;
} Given;

static void parse_given(void *context) {
  Given *given = context;
  OptionEntry *entries = NEW(&given->arena, OptionEntry, given->count);
  for (size_t i = 0; i < given->count; i++)
    entries[i] =
        (OptionEntry){arena_format(&given->arena, "ep.mlx.%s", given->names[i]), given->values[i]};
  arena_check(&given->arena, options_parse("mlx", entries, given->count, given->options));
}

int ort_mlx_status_with(const char *const *names, const char *const *values, size_t count,
                        OrtMlxStatus *out_status) {
  static const char *const policies[] = {"auto", "gpu", "cpu", "off"};
  *out_status = (OrtMlxStatus){0};
  Options options;
  Given given = {.names = names, .values = values, .count = count, .options = &options};
  Status status = arena_try(&given.arena, parse_given, &given);
  arena_deinit(&given.arena);
  Selection selection = status ? (Selection){0} : select_device(&options);
  if (selection.trouble && selection.trouble->code == STATUS_INVALID) status = selection.trouble;
  if (status) {
    SET_TEXT(out_status->warning, status->message);
    status_free(status);
    return -1;
  }
  SET_TEXT(out_status->policy, policies[options.device]);
  SET_TEXT(out_status->backend, selection.gpu ? gpu_kind.name : "cpu");
  SET_TEXT(out_status->device_name, selection.gpu ? selection.gpu->name : "CPU");
  bool insists = options.device == DEVICE_GPU;
  if (selection.trouble && (selection.has_gpu || insists))
    snprintf(out_status->warning, sizeof out_status->warning, "%.900s%s",
             selection.trouble->message, insists ? "" : ". device=off stays on the CPU quietly.");
  out_status->gpu_active = selection.gpu != NULL;
  status_free(selection.trouble);
  return 0;
}

int ort_mlx_status(const char *device, OrtMlxStatus *out_status) {
  return ort_mlx_status_with((const char *[]){"device"}, &device, 1, out_status);
}

int ort_mlx_operator(size_t index, OrtMlxOperator *out_operator) {
  for (const OnnxOp *const *family = onnx_families; *family; family++)
    for (const OnnxOp *op = *family; op->name; op++) {
      if (index--) continue;
      *out_operator = (OrtMlxOperator){op->domain, op->name, op->first, op->last};
      return 0;
    }
  return -1;
}

void ort_mlx_counters(OrtMlxCounters *out_counters) {
  *out_counters = (OrtMlxCounters){counters.lowerings, counters.replays, counters.kernels_compiled,
                                   counters.pinned_bytes, counters.device_bytes};
}
