// The functions of onnxruntime_ep_mlx.h for the platform and its memory. Those for memory load
// neither the driver nor MLX.
#include <string.h>

#include "base/counters.h"
#include "ep/gpu.h"
#include "mlx/metal.h"
#include "mlx/thread.h"
#include "onnxruntime_ep_mlx.h"

static bool is_available(const char *kind) {
  if (strcmp(gpu_kind.name, kind) != 0) return false;
  Gpu *gpus;
  int count;
  Status status = gpu_kind.usable(&gpus, &count);
  if (!status && gpu_kind.probe) status = gpu_kind.probe(gpus);
  bool works = !status;
  status_free(status);
  return works;
}

int ort_mlx_cuda_is_available(void) { return is_available("cuda"); }
int ort_mlx_metal_is_available(void) { return is_available("metal"); }
const char *ort_mlx_metallib_path(void) {
  return is_available("metal") ? metal_kernels_path() : NULL;
}

uint64_t ort_mlx_set_wired_limit(uint64_t bytes) { return metal_set_wired_limit(bytes); }

void ort_mlx_memory_stats(OrtMlxMemory *out_memory) {
  *out_memory = (OrtMlxMemory){counters.device_bytes, counters.peak_device_bytes,
                               gpu_kind.memory ? gpu_kind.memory->cached_bytes() : 0};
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
    if (mlx_if_started(build)) status = mlx_run(build, NULL, clear_mlx_cache, NULL);
  if (gpu_kind.memory) gpu_kind.memory->clear_cache();
  int result = status ? -1 : 0;
  status_free(status);
  return result;
}
