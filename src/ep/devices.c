#include "ep/devices.h"

#include <stdio.h>
#include <strings.h>

#include "ep/allocator.h"
#include "ep/device_tensors.h"
#include "ep/provider.h"

typedef struct {
  OrtEpFactory *factory;
  Offered *offered;
  const OrtHardwareDevice *const *hardware;
  size_t hardware_count;
  OrtEpDevice **devices;
  size_t *count;
} Offer;

// `gpu` is NULL for the CPU.
static Status offer(const Offer *o, const OrtHardwareDevice *hardware, Gpu *gpu) {
  const OrtMemoryInfo *memory = NULL;
  if (o->offered->device_tensors) TRY(device_memory_info(gpu, &memory));
  if (gpu && gpu_kind.memory && !memory) TRY(result_memory_info(&memory));
  char number[16];
  snprintf(number, sizeof number, "%d", gpu ? gpu->index : 0);
  OrtKeyValuePairs *options;
  ort->CreateKeyValuePairs(&options);
  ort->AddKeyValuePair(options, "device_id", number);
  Status status =
      from_ort(ort_ep->CreateEpDevice(o->factory, hardware, NULL, options, &o->devices[*o->count]));
  ort->ReleaseKeyValuePairs(options);
  TRY(status);
  o->offered->hardware[gpu ? gpu->index % MAX_GPUS : 0] = hardware;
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

Status offer_devices(OrtEpFactory *factory, Offered *offered,
                     const OrtHardwareDevice *const *hardware, size_t hardware_count,
                     OrtEpDevice **out_devices, size_t most, size_t *out_count) {
  const Offer *o = &(Offer){factory, offered, hardware, hardware_count, out_devices, out_count};
  *out_count = 0;
  // Of the options, only the environment's are known yet. A session reports a bad one.
  Options options;
  status_free(options_parse(factory->GetName(factory), NULL, 0, &options));
  o->offered->device_tensors = options.device_tensors;
  Gpu *gpus = NULL;
  int count = 0;
  if (options.device != DEVICE_CPU && options.device != DEVICE_OFF)
    status_free(gpu_kind.usable(&gpus, &count));
  for (int i = 0; i < count && *o->count < most; i++)
    TRY(offer_gpu(o, &gpus[i], &o->offered->invented[i]));
  const OrtHardwareDevice *cpu = listed(o, OrtHardwareDeviceType_CPU, NULL);
  return !count && cpu && most ? offer(o, cpu, NULL) : OK;
}

int tensor_device_of(const Offered *offered, const OrtHardwareDevice *hardware) {
  if (!offered->device_tensors) return NO_DEVICE_TENSORS;
  for (int i = 0; hardware && i < MAX_GPUS; i++)
    if (offered->hardware[i] == hardware) return i;
  return 0;
}
