// The functions of onnxruntime_ep_mlx.h.
#include <stdio.h>

#include "base/counters.h"
#include "ep/selection.h"
#include "onnxruntime_ep_mlx.h"

#define SET_TEXT(field, text) snprintf(field, sizeof(field), "%s", text)

const char *ort_mlx_version(void) { return PROJECT_VERSION; }

int ort_mlx_status(const char *device, OrtMlxStatus *out_status) {
  static const char *const policies[] = {"auto", "gpu", "cpu", "off"};
  *out_status = (OrtMlxStatus){0};
  Options options;
  Status status = options_parse("mlx", &(OptionEntry){"ep.mlx.device", device}, 1, &options);
  if (status) {
    SET_TEXT(out_status->warning, status->message);
    status_free(status);
    return -1;
  }
  Selection selection = select_device(&options);
  SET_TEXT(out_status->policy, policies[options.device]);
  SET_TEXT(out_status->backend, selection.gpu ? "cuda" : "cpu");
  SET_TEXT(out_status->device_name, selection.gpu ? selection.gpu->name : "CPU");
  if (selection.trouble && (selection.has_driver || options.device == DEVICE_GPU))
    SET_TEXT(out_status->warning, selection.trouble->message);
  out_status->gpu_active = selection.gpu != NULL;
  status_free(selection.trouble);
  return 0;
}

void ort_mlx_counters(OrtMlxCounters *out_counters) {
  *out_counters = (OrtMlxCounters){counters.lowerings, counters.replays, counters.kernels_compiled,
                                   counters.pinned_bytes, counters.device_bytes};
}
