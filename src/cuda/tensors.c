#include "cuda/tensors.h"

#include <stdatomic.h>

#include "base/counters.h"
#include "cuda/pinned.h"

// Opening takes a lock and a system call, and a run may come here ten times.
static Status open_once(Gpu *gpu) {
  static _Thread_local const Gpu *opened;
  if (opened != gpu) TRY(gpu_open(gpu, DEFAULT_POOL_BYTES));
  opened = gpu;
  return OK;
}

static Status enter(Gpu *gpu) {
  TRY(open_once(gpu));
  return gpu_enter(gpu);
}

static Status wait_and_leave(Status status) {
  if (!status) status = CU(cuStreamSynchronize, CU_STREAM_PER_THREAD);
  gpu_leave();
  return status;
}

// Freed tensors near the host, which others may still be using. A wait takes 2 us and a decoder
// frees four in each step, so they stay until the next wait that is needed anyway.
enum { MOST_RETIRED = 8 };
static _Atomic(void *) retired[MAX_GPUS][MOST_RETIRED];

static bool retire(const Gpu *gpu, void *tensor) {
  for (int i = 0; i < MOST_RETIRED; i++)
    if (atomic_compare_exchange_strong(&retired[gpu->index % MAX_GPUS][i], &(void *){0}, tensor))
      return true;
  return false;
}

Status gpu_await_others(Gpu *gpu) {
  TRY(enter(gpu));
  _Atomic(void *) *own = retired[gpu->index % MAX_GPUS];
  void *taken[MOST_RETIRED];
  for (int i = 0; i < MOST_RETIRED; i++) taken[i] = own[i] ? atomic_exchange(&own[i], NULL) : NULL;
  Status status = CU(cuStreamSynchronize, CU_STREAM_LEGACY);
  gpu_leave();
  for (int i = 0; i < MOST_RETIRED; i++)
    if (taken[i]) pinned_free(taken[i]);
  return status;
}

bool gpu_tensor_is_near_host(const void *device) { return pinned_contains(device, 1); }

Status gpu_tensor_allocate(Gpu *gpu, size_t bytes, bool near_host, void **out_device) {
  if (near_host) {
    TRY(open_once(gpu));
    pinned_enable(gpu);
    if (gpu_tensor_is_near_host(*out_device = pinned_allocate(bytes))) return OK;
    pinned_free(*out_device);
    *out_device = NULL;
  }
  TRY(enter(gpu));
  return wait_and_leave(CU(cuMemAllocFromPoolAsync, (CUdeviceptr *)out_device, bytes, gpu->pool,
                           CU_STREAM_PER_THREAD));
}

void gpu_tensor_free(Gpu *gpu, void *device) {
  if (gpu_tensor_is_near_host(device)) {
    if (retire(gpu, device)) return;
    status_free(gpu_await_others(gpu));
    pinned_free(device);
    return;
  }
  Status status = enter(gpu);
  if (!status)
    status = wait_and_leave(CU(cuMemFreeAsync, device_address(device), CU_STREAM_PER_THREAD));
  // A tensor may outlive the last session, whose end would have trimmed the pool.
  if (!status && !counters.device_bytes) gpu_trim_pool(gpu);
  status_free(status);
}

Status gpu_tensor_copy(Gpu *gpu, void *to, const void *from, size_t bytes) {
  TRY(enter(gpu));
  return wait_and_leave(
      CU(cuMemcpyAsync, device_address(to), device_address(from), bytes, CU_STREAM_PER_THREAD));
}
