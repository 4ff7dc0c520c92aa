#include "ep/allocator.h"

#include <pthread.h>

#include "ep/gpu.h"

static OrtMemoryInfo *memory_info;

Status result_memory_info(const OrtMemoryInfo **out_info) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  Status status =
      memory_info ? OK
                  : ORT(CreateMemoryInfo_V2, "MLX results", OrtMemoryInfoDeviceType_CPU, VENDOR_ID,
                        0, OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator, &memory_info);
  *out_info = memory_info;
  pthread_mutex_unlock(&lock);
  return status;
}

static void *allocate(OrtAllocator *allocator, size_t bytes) {
  (void)allocator;
  return gpu_kind.memory->result_allocate(bytes);
}

static void deallocate(OrtAllocator *allocator, void *memory) {
  (void)allocator;
  gpu_kind.memory->result_free(memory);
}

static const OrtMemoryInfo *info(const OrtAllocator *allocator) {
  (void)allocator;
  return memory_info;
}

OrtAllocator *result_allocator(void) {
  static OrtAllocator allocator = {.version = ORT_API_VERSION,
                                   .Alloc = allocate,
                                   .Free = deallocate,
                                   .Info = info,
                                   .Reserve = allocate};
  return &allocator;
}
