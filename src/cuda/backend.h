// The back end for NVIDIA GPUs: our own kernels, cuBLASLt and MLX, replayed as CUDA graphs.
#pragma once

#include "cuda/driver.h"
#include "runtime/backend.h"

// The GPUs on which everything that we need is at hand. An error says what is missing, and the
// command that mends it.
MUST_USE Status cuda_usable_gpus(Gpu **out_gpus, int *out_count);

MUST_USE Status cuda_backend_create(Gpu *gpu, const Options *options, Logger logger,
                                    Backend **out_backend);
