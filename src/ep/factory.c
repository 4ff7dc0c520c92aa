// The library's entry points, and the factory that they make.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "ep/allocator.h"
#include "ep/device_tensors.h"
#include "ep/devices.h"
#include "ep/provider.h"
#include "ep/schemas.h"
#include "onnxruntime_ep_mlx.h"

#define DEFAULT_NAME "MLXExecutionProvider"

// Each result refers to its factory until it is freed, which may be after the library is
// unregistered. So a factory is never freed, but serves the next registration of its name.
typedef struct Factory {
  OrtEpFactory base;
  struct Factory *next;  // among the released
  char *name;
  Offered offered;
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

static OrtStatus *get_devices(OrtEpFactory *factory, const OrtHardwareDevice *const *hardware,
                              size_t hardware_count, OrtEpDevice **out_devices, size_t most,
                              size_t *out_count) {
  return to_ort(offer_devices(factory, &((Factory *)factory)->offered, hardware, hardware_count,
                              out_devices, most, out_count));
}

// Of the devices given, a session runs on the one that `device_id` names.
static OrtStatus *create_ep(OrtEpFactory *factory, const OrtHardwareDevice *const *hardware,
                            const OrtKeyValuePairs *const *metadata, size_t count,
                            const OrtSessionOptions *session, const OrtLogger *logger,
                            OrtEp **out_ep) {
  (void)metadata;
  int tensor_device = tensor_device_of(&((Factory *)factory)->offered, count ? *hardware : NULL);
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
  *out_transfer = ((Factory *)factory)->offered.device_tensors ? device_transfer() : NULL;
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
