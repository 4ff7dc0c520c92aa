// Apple's GPU.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "ep/gpu.h"
#include "host/backend.h"
#include "mlx/metal.h"

// The MLX thread outlives the registration, and Apple's linker has no `-z nodelete`.
__attribute__((constructor)) static void stay_loaded(void) {
  Dl_info self;
  if (dladdr(&gpu_kind, &self))
    dlopen(self.dli_fname, RTLD_NOLOAD | RTLD_NODELETE | RTLD_LAZY | RTLD_LOCAL);
}

static Status usable(Gpu **out_gpus, int *out_count) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static Gpu gpu;
  const char *name;
  *out_gpus = &gpu, *out_count = 0;
  TRY(metal_open(&name));
  pthread_mutex_lock(&lock);
  if (!*gpu.name) snprintf(gpu.name, sizeof gpu.name, "%s", name);
  pthread_mutex_unlock(&lock);
  *out_count = 1;
  return OK;
}

// Every Mac of this architecture has one, though a sandbox may hide it.
static bool is_present(void) { return true; }

static Status backend_create(Gpu *gpu, const Options *options, Logger logger,
                             Backend **out_backend) {
  (void)gpu;
  if (options->wired_limit_bytes) metal_set_wired_limit((uint64_t)options->wired_limit_bytes);
  return host_backend_create_on(MLX_METAL, options, logger, out_backend);
}

const GpuKind gpu_kind = {.name = "metal",
                          .vendor = "Apple",
                          .vendor_id = 0x106B,
                          .usable = usable,
                          .is_present = is_present,
                          .backend_create = backend_create};
