#include "cuda/driver.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/library.h"
#include "base/process.h"

#define INSTALL_DRIVER "Install driver 580 or later (on Ubuntu: sudo apt install nvidia-driver-580)"

enum { OLDEST_DRIVER = 13000, OLDEST_ARCHITECTURE = 80 };

struct Driver driver;

static struct {
  pthread_once_t once;
  Status status;
  bool suggests_gpu;
  pid_t process;
  Gpu gpus[MAX_GPUS];
  int count;
} found = {.once = PTHREAD_ONCE_INIT};

// Any library's kernel may have caused one of these, and every later call repeats it.
static bool is_sticky(CUresult result) {
  return result == CUDA_ERROR_ILLEGAL_ADDRESS || result == CUDA_ERROR_LAUNCH_TIMEOUT ||
         result == CUDA_ERROR_ASSERT || result == CUDA_ERROR_ECC_UNCORRECTABLE ||
         (result >= CUDA_ERROR_HARDWARE_STACK_ERROR && result <= CUDA_ERROR_LAUNCH_FAILED);
}

Status cuda_status(CUresult result, const char *call) {
  if (result == CUDA_SUCCESS) return OK;
  const char *text = NULL;
  driver.cuGetErrorString(result, &text);
  return fail(result == CUDA_ERROR_OUT_OF_MEMORY ? STATUS_NO_MEMORY : STATUS_PLATFORM,
              "%s: %s (CUDA error %d)%s", call, text ? text : "unknown error", (int)result,
              is_sticky(result) ? ", after which the process cannot use CUDA: restart it" : "");
}

static Status describe(Gpu *gpu) {
  int major = 0, minor = 0;
  TRY(CU(cuDeviceGet, &gpu->device, gpu->index));
  TRY(CU(cuDeviceGetName, gpu->name, sizeof gpu->name, gpu->device));
  TRY(CU(cuDeviceGetPCIBusId, gpu->pci_bus_id, sizeof gpu->pci_bus_id, gpu->device));
  TRY(CU(cuDeviceTotalMem, &gpu->memory_bytes, gpu->device));
  const struct {
    int *value;
    CUdevice_attribute name;
  } attributes[] = {
      {&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
      {&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
      {&gpu->multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
      {&gpu->shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
      {&gpu->has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED},
      {&gpu->reads_pageable, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES}};
  for (int i = 0; i < COUNT_OF(attributes); i++)
    TRY(CU(cuDeviceGetAttribute, attributes[i].value, attributes[i].name, gpu->device));
  gpu->architecture = 10 * major + minor;
  return OK;
}

static Status no_driver(Status cause) {
  Status status = fail(STATUS_PLATFORM,
                       "there is no NVIDIA driver (%s). " INSTALL_DRIVER
                       ", or give the container its GPU (docker run --gpus all)",
                       cause->message);
  status_free(cause);
  return status;
}

static Status no_gpu(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  found.suggests_gpu = visible != NULL;
  if (!visible)
    return fail(STATUS_PLATFORM,
                "the NVIDIA driver finds no GPU. To see what it finds, run: nvidia-smi");
  return fail(STATUS_PLATFORM,
              "CUDA_VISIBLE_DEVICES is \"%s\", which shows no GPU. Run: unset CUDA_VISIBLE_DEVICES",
              visible);
}

static Status load_driver(void) {
  static const char *const names[] = {DRIVER_FUNCTIONS(FUNCTION_NAME)};
  void *library;
  Status status = library_open("libcuda.so.1", &library);
  if (status) return no_driver(status);
  found.suggests_gpu = true;
  int version = 0;
  TRY(library_bind(library, names, 3, &driver));  // those that every driver has
  TRY(CU(cuDriverGetVersion, &version));
  if (version < OLDEST_DRIVER)
    return fail(STATUS_PLATFORM,
                "the NVIDIA driver supports CUDA %d.%d, but 13.0 is needed. " INSTALL_DRIVER,
                version / 1000, version % 1000 / 10);
  TRY(library_bind(library, names, COUNT_OF(names), &driver));
  CUresult result = driver.cuInit(0);
  if (result == CUDA_ERROR_NO_DEVICE) return no_gpu();
  return annotate(cuda_status(result, "cuInit"),
                  "the NVIDIA driver does not start, and nvidia-smi may say why");
}

static Status find_gpus(void) {
  int count;
  TRY(load_driver());
  TRY(CU(cuDeviceGetCount, &count));
  if (!count) return no_gpu();
  Gpu gpu = {0};
  for (; gpu.index < count && found.count < MAX_GPUS; gpu.index++) {
    TRY(describe(&gpu));
    if (gpu.architecture >= OLDEST_ARCHITECTURE && gpu.has_pools) found.gpus[found.count++] = gpu;
  }
  if (found.count) return OK;
  if (gpu.architecture >= OLDEST_ARCHITECTURE)
    return fail(STATUS_PLATFORM, "%s has no memory pools. On a virtual GPU, enable unified memory",
                gpu.name);
  return fail(STATUS_PLATFORM, "%s has compute capability %d.%d, but 8.0 or later is needed",
              gpu.name, gpu.architecture / 10, gpu.architecture % 10);
}

static void find_once(void) {
  found.process = getpid();
  found.status = find_gpus();
}

Status cuda_gpus(Gpu **out_gpus, int *out_count) {
  pthread_once(&found.once, find_once);
  *out_gpus = found.gpus;
  Status status = found.status ? fail(found.status->code, "%s", found.status->message)
                               : check_not_forked(found.process, "CUDA");
  *out_count = status ? 0 : found.count;
  return status;
}

bool cuda_driver_suggests_gpu(void) {
  pthread_once(&found.once, find_once);
  return found.suggests_gpu;
}

Status cuda_library_open(const char *name, void **out_library) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "../nvidia/cu13/lib/%s", name);
  return library_is_beside(path) ? library_open_beside(path, out_library)
                                 : library_open(name, out_library);
}
