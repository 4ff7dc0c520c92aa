// The one kind of GPU that a build knows: gpu_cuda.c on Linux, and gpu_metal.c on macOS.
#pragma once

#include "runtime/backend.h"

#ifdef __APPLE__
enum { MAX_GPUS = 1 };
typedef struct Gpu {
  int index;
  char name[128];
  const char *pci_bus_id;  // NULL
} Gpu;
#else
#include "cuda/driver.h"
#endif

// Of a GPU that does not share the host's memory. See cuda/pinned.h and cuda/tensors.h.
typedef struct GpuMemory {
  void *(*result_allocate)(size_t bytes);
  void (*result_free)(void *memory);
  Status (*tensor_allocate)(Gpu *gpu, size_t bytes, bool near_host, void **out_device);
  bool (*is_near_host)(const void *device);
  Status (*await_others)(Gpu *gpu);
  void (*tensor_free)(Gpu *gpu, void *device);
  Status (*tensor_copy)(Gpu *gpu, void *to, const void *from, size_t bytes);
  size_t (*cached_bytes)(void);
  void (*clear_cache)(void);
} GpuMemory;

typedef struct GpuKind {
  const char *name, *vendor;
  uint32_t vendor_id;
  // The GPUs on which everything that we need is at hand. An error says what is missing.
  Status (*usable)(Gpu **out_gpus, int *out_count);
  bool (*is_present)(void);         // usable or not
  Status (*probe)(const Gpu *gpu);  // optional: runs something on one of those
  bool (*utilization)(const Gpu *gpu, int *out_percent);  // optional
  Status (*backend_create)(Gpu *gpu, const Options *options, Logger logger, Backend **out_backend);
  const GpuMemory *memory;  // or NULL
} GpuKind;

extern const GpuKind gpu_kind;
