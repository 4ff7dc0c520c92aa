// An open GPU: its primary context, which other libraries share, and our pool of its memory.
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "cuda/driver.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(pid_t) process;           // that has opened one
static _Atomic(Gpu *) opened[MAX_GPUS];  // as cuda_gpus lists them

static Status create_pool(Gpu *gpu, cuuint64_t kept_bytes) {
  CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                               .location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu->device}};
  TRY(CU(cuMemPoolCreate, &gpu->pool, &properties));
  return CU(cuMemPoolSetAttribute, gpu->pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept_bytes);
}

Status gpu_open(Gpu *gpu, size_t pool_bytes) {
  Gpu *gpus;
  int count;
  TRY(cuda_gpus(&gpus, &count));  // which fails in the child of a fork
  pthread_mutex_lock(&lock);
  Status status = gpu->context ? OK : CU(cuDevicePrimaryCtxRetain, &gpu->context, gpu->device);
  if (!status && !gpu->pool && !(status = gpu_enter(gpu))) {
    status = create_pool(gpu, pool_bytes);
    gpu_leave();
  }
  process = getpid();
  if (!status) opened[gpu - gpus] = gpu;
  pthread_mutex_unlock(&lock);
  return status;
}

size_t cuda_cached_bytes(void) {
  size_t bytes = 0;
  for (int i = 0; i < MAX_GPUS; i++) {
    const Gpu *gpu = opened[i];
    if (!gpu || process != getpid()) continue;
    cuuint64_t held = 0, used = 0;
    driver.cuMemPoolGetAttribute(gpu->pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &held);
    driver.cuMemPoolGetAttribute(gpu->pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used);
    bytes += held > used ? held - used : 0;
  }
  return bytes;
}

void gpu_trim_pool(const Gpu *gpu) {
  if (process != getpid()) return;
  Status status = gpu_enter(gpu);
  if (!status) {
    driver.cuMemPoolTrimTo(gpu->pool, 0);
    gpu_leave();
  }
  status_free(status);
}

void cuda_clear_cache(void) {
  for (int i = 0; i < MAX_GPUS; i++)
    if (opened[i]) gpu_trim_pool(opened[i]);
}

// While another library captures a stream, as PyTorch does for its graphs, a thread in the default
// mode may neither allocate nor wait: the call fails, and so does the capture.
static _Thread_local struct {
  int depth;
  CUstreamCaptureMode callers_mode;
} entered;

Status gpu_enter(const Gpu *gpu) {
  TRY(CU(cuCtxPushCurrent, gpu->context));
  if (entered.depth++) return OK;
  entered.callers_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver.cuThreadExchangeStreamCaptureMode(&entered.callers_mode);
  return OK;
}

void gpu_leave(void) {
  if (!--entered.depth) driver.cuThreadExchangeStreamCaptureMode(&entered.callers_mode);
  CUcontext ours;
  driver.cuCtxPopCurrent(&ours);
}
