// Memory that callers hold between runs as the GPU's. Each call has finished when it returns, and
// any thread may make one. They follow what others have put on CUDA's default stream.
#pragma once

#include "cuda/driver.h"

// With `near_host` it is pinned memory, if there is any: both the GPU and the host can read that.
MUST_USE Status gpu_tensor_allocate(Gpu *gpu, size_t bytes, bool near_host, void **out_device);
void gpu_tensor_free(Gpu *gpu, void *device);
bool gpu_tensor_is_near_host(const void *device);
// Either side may be host memory, or that of another library.
MUST_USE Status gpu_tensor_copy(Gpu *gpu, void *to, const void *from, size_t bytes);
// Waits for the default stream, and so for every stream that is not a non-blocking one.
MUST_USE Status gpu_await_others(Gpu *gpu);
