#include "cuda/tensors.h"

// Of freed memory, if no session has opened the GPU yet.
enum { KEPT_BYTES = 256 << 20 };

static Status enter(Gpu *gpu) {
  TRY(gpu_open(gpu, KEPT_BYTES));
  return gpu_enter(gpu);
}

static Status wait_and_leave(Status status) {
  if (!status) status = CU(cuStreamSynchronize, CU_STREAM_PER_THREAD);
  gpu_leave();
  return status;
}

Status gpu_tensor_allocate(Gpu *gpu, size_t bytes, void **out_device) {
  TRY(enter(gpu));
  return wait_and_leave(CU(cuMemAllocFromPoolAsync, (CUdeviceptr *)out_device, bytes, gpu->pool,
                           CU_STREAM_PER_THREAD));
}

void gpu_tensor_free(Gpu *gpu, void *device) {
  Status status = enter(gpu);
  status_free(
      status ? status
             : wait_and_leave(CU(cuMemFreeAsync, device_address(device), CU_STREAM_PER_THREAD)));
}

Status gpu_tensor_copy(Gpu *gpu, void *to, const void *from, size_t bytes) {
  TRY(enter(gpu));
  return wait_and_leave(
      CU(cuMemcpyAsync, device_address(to), device_address(from), bytes, CU_STREAM_PER_THREAD));
}
