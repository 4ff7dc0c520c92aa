#include "ep/run_hooks.h"

#include <pthread.h>
#include <unistd.h>

#include "base/stop.h"

enum { MOST_OPTIONS_BYTES = 64 };

static int terminate_offset = -1;

// ONNX Runtime's API sets the terminate flag but cannot read it. So its place is found by watching
// which byte of some run options follows the setters.
static void find_terminate_flag(void) {
  OrtRunOptions *options = NULL;
  status_free(ORT(CreateRunOptions, &options));
  const volatile unsigned char *bytes = (const unsigned char *)options;
  for (int i = 0; options && terminate_offset < 0 && i < MOST_OPTIONS_BYTES; i++) {
    status_free(ORT(RunOptionsUnsetTerminate, options));
    unsigned char unset = bytes[i];
    status_free(ORT(RunOptionsSetTerminate, options));
    if (unset == 0 && bytes[i] == 1) terminate_offset = i;
  }
  ort->ReleaseRunOptions(options);
}

Status run_begin(pid_t process, const OrtRunOptions *options) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (!process) return OK;
  // Even on the CPU: a lock that another thread held at the fork would never open.
  if (process != getpid())
    return fail(STATUS_PLATFORM,
                "a session does not survive a fork: start worker processes with 'spawn'");
  pthread_once(&once, find_terminate_flag);
  stop_flag = options && terminate_offset >= 0 ? (const bool *)options + terminate_offset : NULL;
  return OK;
}

void run_end(const Gpu *gpu, Timeline *timeline) {
  stop_flag = NULL;
  int percent;
  if (gpu && timeline_is_on(timeline) && gpu_kind.utilization &&
      gpu_kind.utilization(gpu, &percent))
    timeline_count(timeline, "mlx.gpu_util_pct", percent);
}
