// Whether this machine can compute on an NVIDIA GPU, and what to tell the user if it cannot.
#pragma once

#include "cuda/driver.h"

// The GPUs on which everything that we need is at hand. An error says what is missing, and the
// command that mends it.
MUST_USE Status cuda_usable_gpus(Gpu **out_gpus, int *out_count);

// Runs a kernel on one of those, once. An error is as above.
MUST_USE Status cuda_check_gpu(const Gpu *gpu);

// Whether there is an NVIDIA GPU at all, usable or not.
bool cuda_gpu_is_present(void);
