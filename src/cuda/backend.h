// The back end for NVIDIA GPUs: our own kernels and MLX, replayed as CUDA graphs.
#pragma once

#include "cuda/driver.h"
#include "runtime/backend.h"

MUST_USE Status cuda_backend_create(Gpu *gpu, const Options *options, Logger logger,
                                    Backend **out_backend);
