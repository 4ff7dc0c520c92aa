// Device memory that callers hold between runs. Each call has finished when it returns, and any
// thread may make one.
#pragma once

#include "cuda/driver.h"

MUST_USE Status gpu_tensor_allocate(Gpu *gpu, size_t bytes, void **out_device);
void gpu_tensor_free(Gpu *gpu, void *device);
// Either side may be host memory.
MUST_USE Status gpu_tensor_copy(Gpu *gpu, void *to, const void *from, size_t bytes);
