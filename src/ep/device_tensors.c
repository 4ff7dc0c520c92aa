#include "ep/device_tensors.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  OrtAllocator allocator;
  OrtMemoryInfo *info;
  Gpu *gpu;
} DeviceMemory;

// By device id. They are set while the library is registered.
static DeviceMemory memories[MAX_GPUS];

// NULL where device tensors are in the host's memory.
static Gpu *separate_gpu(const DeviceMemory *memory) {
  return gpu_kind.memory ? memory->gpu : NULL;
}

static void *allocate(OrtAllocator *allocator, size_t bytes) {
  Gpu *gpu = separate_gpu((DeviceMemory *)allocator);
  if (!gpu) return malloc(bytes + 1);
  void *device = NULL;
  status_free(
      gpu_kind.memory->tensor_allocate(gpu, bytes + 1, &device));  // ONNX Runtime reports a NULL
  return device;
}

static void deallocate(OrtAllocator *allocator, void *memory) {
  Gpu *gpu = separate_gpu((DeviceMemory *)allocator);
  if (gpu && memory) gpu_kind.memory->tensor_free(gpu, memory);
  if (!gpu) free(memory);
}

static const OrtMemoryInfo *info_of(const OrtAllocator *allocator) {
  return ((const DeviceMemory *)allocator)->info;
}

static DeviceMemory *memory_for(const Gpu *gpu) {
  return &memories[gpu ? gpu->index % MAX_GPUS : 0];
}

Status device_memory_info(Gpu *gpu, const OrtMemoryInfo **out_info) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  DeviceMemory *memory = memory_for(gpu);
  Status status = OK;
  pthread_mutex_lock(&lock);
  if (!memory->info) {
    *memory =
        (DeviceMemory){{ORT_API_VERSION, allocate, deallocate, info_of, allocate}, .gpu = gpu};
    status = ORT(CreateMemoryInfo_V2, "MLX", OrtMemoryInfoDeviceType_GPU, VENDOR_ID,
                 gpu ? gpu->index : 0, OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator,
                 &memory->info);
  }
  pthread_mutex_unlock(&lock);
  *out_info = memory->info;
  return status;
}

bool has_device_memory(const Gpu *gpu) {
  return memory_for(gpu)->info && memory_for(gpu)->gpu == gpu;
}

static DeviceMemory *memory_of(const OrtMemoryDevice *device) {
  if (!device || ort_ep->MemoryDevice_GetDeviceType(device) != OrtMemoryInfoDeviceType_GPU ||
      ort_ep->MemoryDevice_GetVendorId(device) != VENDOR_ID)
    return NULL;
  DeviceMemory *memory = &memories[ort_ep->MemoryDevice_GetDeviceId(device) % MAX_GPUS];
  return memory->info ? memory : NULL;
}

OrtAllocator *device_allocator(const OrtMemoryInfo *info) {
  return (OrtAllocator *)memory_of(ort_ep->MemoryInfo_GetMemoryDevice(info));
}

bool is_device_tensor(const OrtValue *value) {
  return memory_of(ort_ep->Value_GetMemoryDevice(value));
}

static bool is_reachable(const OrtMemoryDevice *device) {
  return memory_of(device) ||
         ort_ep->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU;
}

static bool can_copy(const OrtDataTransferImpl *transfer, const OrtMemoryDevice *from,
                     const OrtMemoryDevice *to) {
  (void)transfer;
  return (memory_of(from) || memory_of(to)) && is_reachable(from) && is_reachable(to);
}

static Status copy_tensor(const OrtValue *from, OrtValue *to) {
  const DeviceMemory *memory =
      memory_of(ort_ep->Value_GetMemoryDevice(is_device_tensor(from) ? from : to));
  const void *source;
  void *target;
  size_t bytes, room;
  TRY(ORT(GetTensorSizeInBytes, from, &bytes));
  TRY(ORT(GetTensorSizeInBytes, to, &room));
  if (bytes != room)
    return fail(STATUS_INVALID, "cannot copy a tensor of %zu bytes to one of %zu", bytes, room);
  TRY(ORT(GetTensorData, from, &source));
  TRY(ORT(GetTensorMutableData, to, &target));
  if (!bytes || source == target) return OK;
  if (memory && separate_gpu(memory))
    return gpu_kind.memory->tensor_copy(memory->gpu, target, source, bytes);
  memmove(target, source, bytes);
  return OK;
}

static OrtStatus *copy_tensors(OrtDataTransferImpl *transfer, const OrtValue **from, OrtValue **to,
                               OrtSyncStream **streams, size_t count) {
  (void)transfer, (void)streams;
  Status status = OK;
  for (size_t i = 0; i < count && !status; i++) status = copy_tensor(from[i], to[i]);
  return to_ort(status);
}

static void release_transfer(OrtDataTransferImpl *transfer) { (void)transfer; }

OrtDataTransferImpl *device_transfer(void) {
  static OrtDataTransferImpl transfer = {ORT_API_VERSION, release_transfer, can_copy, copy_tensors};
  return &transfer;
}
