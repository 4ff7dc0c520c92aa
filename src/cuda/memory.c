// Device memory against the session's limit, and the arena and staging of a frame.
#include <inttypes.h>

#include "base/counters.h"
#include "cuda/frame.h"
#include "mlx/thread.h"

enum { GRANULE = 2 << 20, LEAST_STAGING = 1 << 20 };

Status device_reserve(const CudaBackend *backend, size_t bytes) {
  const MlxBridge *mlx = mlx_if_started(MLX_BUILD_CUDA);
  int64_t limit = backend->base.options.memory_limit_bytes;
  int64_t used = atomic_fetch_add(&counters.device_bytes, (int64_t)bytes) +
                 (mlx ? (int64_t)mlx->memory().active : 0);
  if ((int64_t)bytes <= limit - used) {
    counters_note_peak();
    return OK;
  }
  counters.device_bytes -= (int64_t)bytes;
  return fail(STATUS_NO_MEMORY,
              "%zu bytes are needed beside %" PRId64 " in use, and memory_limit_bytes is %" PRId64,
              bytes, used, limit);
}

Status device_allocate(const CudaBackend *backend, size_t bytes, void **out_device) {
  TRY(device_reserve(backend, bytes));
  CUdeviceptr address = 0;
  Status status = CU(cuMemAlloc, &address, bytes);
  if (status) counters.device_bytes -= (int64_t)bytes;
  *out_device = device_pointer(address);
  return annotate(status, "allocating %zu bytes", bytes);
}

void device_free(void *device, size_t bytes) {
  if (device) driver.cuMemFree(device_address(device));
  counters.device_bytes -= (int64_t)bytes;
}

Status copy_and_wait(void *to, const void *from, size_t bytes, CUstream stream) {
  TRY(CU(cuMemcpyAsync, device_address(to), device_address(from), bytes, stream));
  return CU(cuStreamSynchronize, stream);
}

static void free_arena(DeviceFrame *frame) {
  device_free(frame->arena, frame->arena_bytes);
  frame->arena = NULL;
  frame->arena_bytes = 0;
}

static void free_staging(DeviceFrame *frame) {
  if (frame->staging) driver.cuMemFreeHost(frame->staging);
  counters.pinned_bytes -= (int64_t)frame->staging_bytes;
  frame->staging = NULL;
  frame->staging_bytes = 0;
}

void frame_free_memory(DeviceFrame *frame) {
  frame_drop_recordings(frame);
  free_arena(frame);
  free_staging(frame);
}

// Sizes that creep up grow it by half, so that it happens a few times only.
static size_t grown(size_t held, size_t needed) {
  return align_up((size_t)max64((int64_t)needed, (int64_t)(held + held / 2)), GRANULE);
}

static Status grow_arena(DeviceFrame *frame, size_t needed) {
  size_t bytes = grown(frame->arena_bytes, needed);
  free_arena(frame);
  Status status = device_allocate(frame->backend, bytes, (void **)&frame->arena);
  if (status) {
    status_free(status);
    TRY(device_allocate(frame->backend, bytes = needed, (void **)&frame->arena));
  }
  frame->arena_bytes = bytes;
  return OK;
}

static Status grow_staging(DeviceFrame *frame, size_t needed) {
  size_t bytes = needed <= LEAST_STAGING ? LEAST_STAGING : grown(frame->staging_bytes, needed);
  free_staging(frame);
  TRY(CU(cuMemHostAlloc, (void **)&frame->staging, bytes, CU_MEMHOSTALLOC_DEVICEMAP));
  frame->staging_bytes = bytes;
  counters.pinned_bytes += (int64_t)bytes;
  return OK;
}

Status frame_reserve(DeviceFrame *frame, size_t arena_bytes, size_t staging_bytes) {
  if (arena_bytes <= frame->arena_bytes && staging_bytes <= frame->staging_bytes) return OK;
  TRY(CU(cuStreamSynchronize, frame->stream));
  frame_drop_recordings(frame);
  if (arena_bytes > frame->arena_bytes) TRY(grow_arena(frame, arena_bytes));
  return staging_bytes > frame->staging_bytes ? grow_staging(frame, staging_bytes) : OK;
}
