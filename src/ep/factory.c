// The library's entry points, and the devices that it offers.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "ep/allocator.h"
#include "ep/device_tensors.h"
#include "ep/provider.h"
#include "ep/schemas.h"
#include "ep/selection.h"
#include "onnxruntime_ep_mlx.h"

#define DEFAULT_NAME "MLXExecutionProvider"

// Each result refers to its factory until it is freed, which may be after the library is
// unregistered. So a factory is never freed, but serves the next registration of its name.
typedef struct Factory {
  OrtEpFactory base;
  struct Factory *next;  // among the released
  char *name;
  bool device_tensors;
  OrtHardwareDevice *invented[MAX_GPUS];       // for the GPUs that ONNX Runtime does not list
  const OrtHardwareDevice *offered[MAX_GPUS];  // by device id
} Factory;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Factory *released;

static const char *get_name(const OrtEpFactory *factory) {
  return ((const Factory *)factory)->name;
}

static const char *get_vendor(const OrtEpFactory *factory) {
  (void)factory;
  return VENDOR;
}

static uint32_t get_vendor_id(const OrtEpFactory *factory) {
  (void)factory;
  return VENDOR_ID;
}

static const char *get_version(const OrtEpFactory *factory) {
  (void)factory;
  return ort_mlx_version();
}

static bool is_stream_aware(const OrtEpFactory *factory) {
  (void)factory;
  return false;
}

typedef struct {
  Factory *factory;
  const OrtHardwareDevice *const *hardware;
  size_t hardware_count;
  OrtEpDevice **devices;
  size_t *count;
} Offer;

// `gpu` is NULL for the CPU.
static Status offer(const Offer *o, const OrtHardwareDevice *hardware, Gpu *gpu) {
  const OrtMemoryInfo *memory = NULL;
  if (o->factory->device_tensors) TRY(device_memory_info(gpu, &memory));
  if (gpu && gpu_kind.memory && !memory) TRY(result_memory_info(&memory));
  char number[16];
  snprintf(number, sizeof number, "%d", gpu ? gpu->index : 0);
  OrtKeyValuePairs *options;
  ort->CreateKeyValuePairs(&options);
  ort->AddKeyValuePair(options, "device_id", number);
  Status status = from_ort(
      ort_ep->CreateEpDevice(&o->factory->base, hardware, NULL, options, &o->devices[*o->count]));
  ort->ReleaseKeyValuePairs(options);
  TRY(status);
  o->factory->offered[gpu ? gpu->index % MAX_GPUS : 0] = hardware;
  OrtEpDevice *device = o->devices[(*o->count)++];
  return memory ? from_ort(ort_ep->EpDevice_AddAllocatorInfo(device, memory)) : OK;
}

static const OrtHardwareDevice *listed(const Offer *o, OrtHardwareDeviceType type,
                                       const char *pci_bus_id) {
  for (size_t i = 0; i < o->hardware_count; i++) {
    const char *bus = ort->GetKeyValue(ort->HardwareDevice_Metadata(o->hardware[i]), "pci_bus_id");
    if (ort->HardwareDevice_Type(o->hardware[i]) == type &&
        (!pci_bus_id || (bus && !strcasecmp(bus, pci_bus_id))))
      return o->hardware[i];
  }
  return NULL;
}

static Status offer_gpu(const Offer *o, Gpu *gpu, OrtHardwareDevice **invented) {
  const OrtHardwareDevice *hardware = listed(o, OrtHardwareDeviceType_GPU, gpu->pci_bus_id);
  if (!hardware && !*invented)
    TRY(from_ort(ort_ep->CreateHardwareDevice(OrtHardwareDeviceType_GPU, gpu_kind.vendor_id,
                                              gpu->index, gpu_kind.vendor, NULL, invented)));
  return offer(o, hardware ? hardware : *invented, gpu);
}

static Status offer_devices(const Offer *o, size_t most) {
  // Of the options, only the environment's are known yet. A session reports a bad one.
  Options options;
  status_free(options_parse(o->factory->name, NULL, 0, &options));
  o->factory->device_tensors = options.device_tensors;
  Gpu *gpus = NULL;
  int count = 0;
  if (options.device != DEVICE_CPU && options.device != DEVICE_OFF)
    status_free(gpu_kind.usable(&gpus, &count));
  for (int i = 0; i < count && *o->count < most; i++)
    TRY(offer_gpu(o, &gpus[i], &o->factory->invented[i]));
  const OrtHardwareDevice *cpu = listed(o, OrtHardwareDeviceType_CPU, NULL);
  return !count && cpu && most ? offer(o, cpu, NULL) : OK;
}

static OrtStatus *get_devices(OrtEpFactory *factory, const OrtHardwareDevice *const *hardware,
                              size_t hardware_count, OrtEpDevice **out_devices, size_t most,
                              size_t *out_count) {
  *out_count = 0;
  return to_ort(offer_devices(
      &(Offer){(Factory *)factory, hardware, hardware_count, out_devices, out_count}, most));
}

// Of the devices given, a session runs on the one that `device_id` names.
static OrtStatus *create_ep(OrtEpFactory *factory, const OrtHardwareDevice *const *hardware,
                            const OrtKeyValuePairs *const *metadata, size_t count,
                            const OrtSessionOptions *session, const OrtLogger *logger,
                            OrtEp **out_ep) {
  (void)metadata;
  const Factory *own = (Factory *)factory;
  int tensor_device = own->device_tensors ? 0 : NO_DEVICE_TENSORS;
  for (int i = 0; own->device_tensors && count && i < MAX_GPUS; i++)
    if (own->offered[i] == *hardware) tensor_device = i;
  return to_ort(provider_create(get_name(factory), tensor_device, session, logger, out_ep));
}

static void release_ep(OrtEpFactory *factory, OrtEp *ep) {
  (void)factory;
  provider_destroy(ep);
}

static OrtStatus *create_allocator(OrtEpFactory *factory, const OrtMemoryInfo *info,
                                   const OrtKeyValuePairs *options, OrtAllocator **out_allocator) {
  (void)factory, (void)options;
  OrtAllocator *on_device = info ? device_allocator(info) : NULL;
  *out_allocator = on_device ? on_device : info && gpu_kind.memory ? result_allocator() : NULL;
  return NULL;
}

static void release_allocator(OrtEpFactory *factory, OrtAllocator *allocator) {
  (void)factory, (void)allocator;
}

static OrtStatus *create_transfer(OrtEpFactory *factory, OrtDataTransferImpl **out_transfer) {
  *out_transfer = ((Factory *)factory)->device_tensors ? device_transfer() : NULL;
  return NULL;
}

ORT_MLX_API OrtStatus *ReleaseEpFactory(OrtEpFactory *base) {
  Factory *factory = (Factory *)base;
  pthread_mutex_lock(&lock);
  factory->next = released;
  released = factory;
  pthread_mutex_unlock(&lock);
  return NULL;
}

static Factory *take_released(const char *name) {
  pthread_mutex_lock(&lock);
  Factory **link = &released;
  while (*link && strcmp((*link)->name, name) != 0) link = &(*link)->next;
  Factory *factory = *link;
  if (factory) *link = factory->next;
  pthread_mutex_unlock(&lock);
  return factory;
}

static Factory *factory_create(const char *name) {
  Factory *factory = malloc(sizeof *factory);
  char *copy = strdup(name);
  if (!factory || !copy) {
    free(factory);
    free(copy);
    return NULL;
  }
  *factory = (Factory){.base = {.ort_version_supported = ORT_API_VERSION,
                                .GetName = get_name,
                                .GetVendor = get_vendor,
                                .GetSupportedDevices = get_devices,
                                .CreateEp = create_ep,
                                .ReleaseEp = release_ep,
                                .GetVendorId = get_vendor_id,
                                .GetVersion = get_version,
                                .CreateAllocator = create_allocator,
                                .ReleaseAllocator = release_allocator,
                                .CreateDataTransfer = create_transfer,
                                .IsStreamAware = is_stream_aware,
                                .GetNumCustomOpDomains = schemas_count_domains,
                                .GetCustomOpDomains = schemas_get_domains},
                       .name = copy};
  return factory;
}

ORT_MLX_API OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *base,
                                         const OrtLogger *logger, OrtEpFactory **out_factories,
                                         size_t most, size_t *out_count) {
  (void)logger;
  *out_count = 0;
  OrtStatus *status = connect_api(base);
  if (status || !most) return status;
  if (!name || !*name) name = DEFAULT_NAME;
  Factory *factory = take_released(name);
  if (!factory && !(factory = factory_create(name))) return to_ort(out_of_memory());
  out_factories[(*out_count)++] = &factory->base;
  return NULL;
}
