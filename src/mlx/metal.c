#include "mlx/metal.h"

#include <pthread.h>

#include "mlx/thread.h"

static struct {
  pthread_mutex_t lock;
  const MlxBridge *bridge;  // once it is open
  MlxGpu gpu;
  uint64_t wired_limit;
} metal = {.lock = PTHREAD_MUTEX_INITIALIZER};

static Status apply_wired_limit(void) {
  size_t most = metal.gpu.most_wired_bytes;
  return mlx_status(metal.bridge->wire(metal.wired_limit < most ? metal.wired_limit : most));
}

static Status open_once(void) {
  if (metal.bridge) return OK;
  const MlxBridge *bridge;
  TRY(annotate(mlx_load(MLX_BUILD_CPU, &bridge), "Metal needs mlx-metal==" MLX_PINNED_VERSION));
  TRY(mlx_status(bridge->open_metal(&metal.gpu)));
  metal.bridge = bridge;
  return metal.wired_limit ? apply_wired_limit() : OK;  // Python's MLX may have set one
}

Status metal_open(const char **out_name) {
  pthread_mutex_lock(&metal.lock);
  Status status = open_once();
  *out_name = metal.gpu.name;
  pthread_mutex_unlock(&metal.lock);
  return status;
}

const char *metal_kernels_path(void) { return metal.gpu.kernels_path; }

uint64_t metal_set_wired_limit(uint64_t bytes) {
  pthread_mutex_lock(&metal.lock);
  uint64_t old = metal.wired_limit;
  metal.wired_limit = bytes;
  if (metal.bridge) status_free(apply_wired_limit());  // MLX refuses only what is above the most
  pthread_mutex_unlock(&metal.lock);
  return old;
}
