#include "ep/device_tensors.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  OrtAllocator allocator;
  OrtMemoryInfo *info;
  Gpu *gpu;
} DeviceMemory;

// Lengths and token ids are often needed on the host, and cost less to write there.
enum { MOST_NEAR_HOST = 1 << 10, MOST_OUTPUT_NEAR_HOST = 4 << 20 };

// For an output that the caller wants on the host, ONNX Runtime asks us for a device tensor, and
// copies it afterwards. So an output with the size of the last download is made near the host.
static _Thread_local size_t downloaded_bytes;
static _Thread_local bool is_output;

void expect_output(bool is_expected) { is_output = is_expected; }

// By device id. They are set while the library is registered.
static DeviceMemory memories[MAX_GPUS];

// NULL where device tensors are in the host's memory.
static Gpu *separate_gpu(const DeviceMemory *memory) {
  return gpu_kind.memory ? memory->gpu : NULL;
}

static void *allocate(OrtAllocator *allocator, size_t bytes) {
  Gpu *gpu = separate_gpu((DeviceMemory *)allocator);
  if (!gpu) return malloc(bytes + 1);
  bool will_be_downloaded =
      is_output && bytes == downloaded_bytes && bytes <= MOST_OUTPUT_NEAR_HOST;
  if (will_be_downloaded) downloaded_bytes = 0;
  void *device = NULL;  // ONNX Runtime reports a NULL
  status_free(gpu_kind.memory->tensor_allocate(
      gpu, bytes + !bytes, will_be_downloaded || bytes <= MOST_NEAR_HOST, &device));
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

// Ours on that device, which may also be named as its vendor's, as PyTorch's tensors are.
static DeviceMemory *memory_of(const OrtMemoryDevice *device) {
  if (!device || ort_ep->MemoryDevice_GetDeviceType(device) != OrtMemoryInfoDeviceType_GPU)
    return NULL;
  DeviceMemory *memory = &memories[ort_ep->MemoryDevice_GetDeviceId(device) % MAX_GPUS];
  uint32_t vendor = ort_ep->MemoryDevice_GetVendorId(device);
  bool is_same_gpu = vendor == gpu_kind.vendor_id && separate_gpu(memory);
  return memory->info && (vendor == VENDOR_ID || is_same_gpu) ? memory : NULL;
}

static bool is_ours(const OrtMemoryDevice *device) {
  return memory_of(device) && ort_ep->MemoryDevice_GetVendorId(device) == VENDOR_ID;
}

OrtAllocator *device_allocator(const OrtMemoryInfo *info) {
  return (OrtAllocator *)memory_of(ort_ep->MemoryInfo_GetMemoryDevice(info));
}

static DeviceMemory *memory_of_value(const OrtValue *value) {
  return memory_of(ort_ep->Value_GetMemoryDevice(value));
}

bool is_on_device(const OrtValue *value, const void *data) {
  const DeviceMemory *memory = memory_of_value(value);
  return memory && !(separate_gpu(memory) && gpu_kind.memory->is_near_host(data));
}

Status await_device_tensor(const OrtValue *value, bool *out_has_waited) {
  const DeviceMemory *memory = memory_of_value(value);
  if (!memory) return OK;
  *out_has_waited = true;
  return separate_gpu(memory) ? gpu_kind.memory->await_others(memory->gpu) : OK;
}

static bool is_reachable(const OrtMemoryDevice *device) {
  return memory_of(device) ||
         ort_ep->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU;
}

static bool can_copy(const OrtDataTransferImpl *transfer, const OrtMemoryDevice *from,
                     const OrtMemoryDevice *to) {
  (void)transfer;
  return (is_ours(from) || is_ours(to)) && is_reachable(from) && is_reachable(to);
}

static Status copy_tensor(const OrtValue *from, OrtValue *to) {
  const DeviceMemory *memory = memory_of_value(memory_of_value(from) ? from : to);
  Gpu *gpu = memory ? separate_gpu(memory) : NULL;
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
  if (!memory_of_value(to)) downloaded_bytes = bytes;
  if (gpu && (is_on_device(from, source) || is_on_device(to, target)))
    return gpu_kind.memory->tensor_copy(gpu, target, source, bytes);
  if (gpu) TRY(gpu_kind.memory->await_others(gpu));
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
