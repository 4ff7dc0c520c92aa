// NVIDIA's driver and libraries, loaded at run time, and the GPUs that they offer.
#pragma once

#include <cuda.h>
#include <stdbool.h>

#include "base/status.h"

// A library's functions as a struct of pointers: list them in an X-macro, and use these two on it.
#define FUNCTION_POINTER(name) __typeof__(name) *name;
#define FUNCTION_NAME(name) QUOTED(name),  // after cuda.h has added any version suffix
#define QUOTED(name) #name

// cuda.h leaves these two to a header of another package.
CUresult cuProfilerStart(void);
CUresult cuProfilerStop(void);

// clang-format off
#define DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) \
  X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute) X(cuDeviceGetPCIBusId) \
  X(cuDeviceTotalMem) X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent) \
  X(cuMemAlloc) X(cuMemFree) X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemcpyAsync) X(cuMemsetD32Async) \
  X(cuMemcpy2DAsync) X(cuMemPoolCreate) X(cuMemPoolSetAttribute) X(cuMemPoolGetAttribute) X(cuMemPoolTrimTo) \
  X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync) \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamQuery) X(cuLaunchHostFunc) \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventElapsedTime) X(cuStreamWaitEvent) \
  X(cuGraphCreate) X(cuGraphDestroy) X(cuGraphAddDependencies) X(cuGraphAddKernelNode) X(cuGraphKernelNodeSetAttribute) \
  X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) X(cuGraphExecDestroy) \
  X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncSetAttribute) X(cuLaunchKernelEx) \
  X(cuGraphDebugDotPrint) X(cuProfilerStart) X(cuProfilerStop) X(cuTensorMapEncodeTiled) \
  X(cuThreadExchangeStreamCaptureMode)
// clang-format on

extern struct Driver { DRIVER_FUNCTIONS(FUNCTION_POINTER) } driver;

MUST_USE Status cuda_status(CUresult result, const char *call);
#define CU(name, ...) cuda_status(driver.name(__VA_ARGS__), #name)

static inline CUdeviceptr device_address(const void *pointer) {
  return (CUdeviceptr)(uintptr_t)pointer;
}
static inline void *device_pointer(uint64_t address) {
  return (void *)(uintptr_t)address;  // NOLINT(performance-no-int-to-ptr)
}

enum { MAX_GPUS = 16 };

// They last as long as the process.
typedef struct Gpu {
  int index;
  CUdevice device;
  char name[128], pci_bus_id[32];
  int architecture;  // 90 for compute capability 9.0
  int multiprocessors, shared_bytes;
  int has_pools;
  int reads_pageable;  // where it lies, as on Grace, so a copy from there is not staged
  size_t memory_bytes;
  // Set by gpu_open.
  CUcontext context;
  CUmemoryPool pool;
} Gpu;

// ---- driver.c

// The GPUs that we can use. An error says why there is none. The first call loads the driver.
MUST_USE Status cuda_gpus(Gpu **out_gpus, int *out_count);
bool cuda_driver_suggests_gpu(void);  // it is installed, and has not said that there is none

// A library from NVIDIA's wheels beside this package, or else from the system.
MUST_USE Status cuda_library_open(const char *name, void **out_library);

// ---- context.c

// Freed memory that the pools of all open GPUs keep.
size_t cuda_cached_bytes(void);
void cuda_clear_cache(void);
void gpu_trim_pool(const Gpu *gpu);

// Of freed memory, if something other than a session is the first to open the GPU.
enum { DEFAULT_POOL_BYTES = 256 << 20 };
MUST_USE Status gpu_open(Gpu *gpu, size_t pool_bytes);
// Driver calls stand between these two, which leave the caller's own context as it was.
MUST_USE Status gpu_enter(const Gpu *gpu);
void gpu_leave(void);
