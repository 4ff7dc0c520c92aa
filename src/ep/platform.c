// The functions of onnxruntime_ep_mlx.h for the platform and its memory. Those for memory load
// neither the driver nor MLX.
#include "base/counters.h"
#include "cuda/usable.h"
#include "mlx/thread.h"
#include "onnxruntime_ep_mlx.h"

int ort_mlx_cuda_is_available(void) {
  Gpu *gpus;
  int count;
  status_free(cuda_usable_gpus(&gpus, &count));
  return count > 0;
}

// The library is built for Linux alone.
int ort_mlx_metal_is_available(void) { return 0; }
const char *ort_mlx_metallib_path(void) { return NULL; }

uint64_t ort_mlx_set_wired_limit(uint64_t bytes) {
  static _Atomic(uint64_t) limit;
  return atomic_exchange(&limit, bytes);
}

void ort_mlx_memory_stats(OrtMlxMemory *out_memory) {
  *out_memory =
      (OrtMlxMemory){counters.device_bytes, counters.peak_device_bytes, cuda_cached_bytes()};
  for (MlxBuild build = 0; build < MLX_BUILD_COUNT; build++) {
    const MlxBridge *mlx = mlx_if_started(build);
    MlxMemory memory = mlx ? mlx->memory() : (MlxMemory){0};
    out_memory->active += memory.active;
    out_memory->peak += memory.peak;
    out_memory->cached += memory.cached;
  }
}

static Status clear_mlx_cache(const MlxBridge *mlx, void *unused) {
  (void)unused;
  mlx->clear_cache();
  return OK;
}

int ort_mlx_clear_cache(void) {
  Status status = OK;
  for (MlxBuild build = 0; build < MLX_BUILD_COUNT && !status; build++)
    if (mlx_if_started(build)) status = mlx_run(build, 0, clear_mlx_cache, NULL);
  cuda_clear_cache();
  int result = status ? -1 : 0;
  status_free(status);
  return result;
}
