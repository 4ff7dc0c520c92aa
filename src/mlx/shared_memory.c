#include "mlx/shared_memory.h"

#include <stdlib.h>

#include "mlx/thread.h"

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
  return mlx_run(MLX_BUILD_CPU, options, allocate, &(Allocation){bytes, out_data});
}

void shared_free(int device, void *data) {
  if (!is_metal_memory(device))
    free(data);
  else if (data)
    status_free(mlx_run(MLX_BUILD_CPU, NULL, deallocate, data));  // a fork's child owns none of it
}
