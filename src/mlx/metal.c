#include "mlx/metal.h"

#include <pthread.h>
#include <stdlib.h>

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
  TRY(annotate(mlx_load(MLX_BUILD_CPU, &bridge),
               "MLX does not load (run: pip install mlx-metal==" MLX_PINNED_VERSION ")"));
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

// On macOS every array is a Metal buffer, also on the CPU, and to make one maps all of its pages.
static bool is_metal_memory(int device) {
#ifdef __APPLE__
  (void)device;
  return true;
#else
  return device == MLX_AS_METAL;
#endif
}

typedef struct {
  size_t bytes;
  void **data;
} Allocation;

static Status allocate(const MlxBridge *mlx, void *context) {
  const Allocation *allocation = context;
  return mlx_status(mlx->allocate(allocation->bytes, allocation->data));
}

static Status deallocate(const MlxBridge *mlx, void *data) {
  mlx->deallocate(data);
  return OK;
}

Status shared_allocate(int device, const Options *options, size_t bytes, void **out_data) {
  if (!is_metal_memory(device)) return (*out_data = malloc(bytes)) ? OK : out_of_memory();
  return mlx_run(MLX_BUILD_CPU, (size_t)options->cache_limit_bytes / 2, allocate,
                 &(Allocation){bytes, out_data});
}

void shared_free(int device, void *data) {
  if (!is_metal_memory(device))
    free(data);
  else if (data)
    status_free(mlx_run(MLX_BUILD_CPU, 0, deallocate, data));  // a fork's child owns none of it
}
