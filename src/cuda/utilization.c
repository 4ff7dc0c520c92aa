#include "cuda/utilization.h"

#include <pthread.h>

#include "base/library.h"
#include "base/timeline.h"

// Asking is slow beside a short run, and the driver's own period is no shorter than this.
enum { PERIOD_NANOSECONDS = 100000000 };

typedef struct {
  unsigned gpu, memory;
} Rates;

static struct {
  int (*init)(void);
  int (*find)(const char *pci_bus_id, void **out_device);
  int (*rates)(void *device, Rates *out_rates);
} nvml;
static bool is_loaded;

static void load(void) {
  static const char *const names[] = {"nvmlInit_v2", "nvmlDeviceGetHandleByPciBusId_v2",
                                      "nvmlDeviceGetUtilizationRates"};
  void *library;
  Status status = library_open("libnvidia-ml.so.1", &library);
  if (!status) status = library_bind(library, names, COUNT_OF(names), &nvml);
  is_loaded = !status && !nvml.init();
  status_free(status);
}

static int ask(const Gpu *gpu) {
  void *device;
  Rates rates;
  return nvml.find(gpu->pci_bus_id, &device) || nvml.rates(device, &rates) ? -1 : (int)rates.gpu;
}

bool cuda_utilization(const Gpu *gpu, int *out_percent) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  static _Thread_local struct {
    const Gpu *gpu;
    int64_t time;
    int percent;
  } last;
  pthread_once(&once, load);
  if (!is_loaded) return false;
  if (last.gpu != gpu || timeline_now() - last.time > PERIOD_NANOSECONDS)
    last = (__typeof__(last)){gpu, timeline_now(), ask(gpu)};
  *out_percent = last.percent;
  return last.percent >= 0;
}
