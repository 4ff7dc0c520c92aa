// Apple's GPU, which MLX drives. It shares the host's memory, so its back end is that of the CPU
// with another stream, MLX's fast paths, and weights in buffers that Metal knows.
#pragma once

#include "base/status.h"
#include "mlx/bridge.h"

// Starts Metal. An error says why it cannot be used.
MUST_USE Status metal_open(const char **out_name);
const char *metal_kernels_path(void);  // once it is open

// Returns the old limit. It takes effect while Metal is open, up to the most that the GPU allows.
uint64_t metal_set_wired_limit(uint64_t bytes);
