// NVIDIA's GPUs.
#include "cuda/backend.h"
#include "cuda/pinned.h"
#include "cuda/tensors.h"
#include "cuda/usable.h"
#include "cuda/utilization.h"
#include "ep/gpu.h"

static const GpuMemory memory = {.result_allocate = pinned_allocate,
                                 .result_free = pinned_free,
                                 .tensor_allocate = gpu_tensor_allocate,
                                 .is_near_host = gpu_tensor_is_near_host,
                                 .await_others = gpu_await_others,
                                 .tensor_free = gpu_tensor_free,
                                 .tensor_copy = gpu_tensor_copy,
                                 .cached_bytes = cuda_cached_bytes,
                                 .clear_cache = cuda_clear_cache};

const GpuKind gpu_kind = {.name = "cuda",
                          .vendor = "NVIDIA",
                          .vendor_id = 0x10DE,
                          .usable = cuda_usable_gpus,
                          .is_present = cuda_gpu_is_present,
                          .probe = cuda_check_gpu,
                          .utilization = cuda_utilization,
                          .backend_create = cuda_backend_create,
                          .memory = &memory};
