// The devices that a factory offers: each usable GPU, or else the CPU.
#pragma once

#include "ep/api.h"
#include "ep/gpu.h"

typedef struct Offered {  // a zeroed one has offered nothing yet
  bool device_tensors;
  OrtHardwareDevice *invented[MAX_GPUS];        // for the GPUs that ONNX Runtime does not list
  const OrtHardwareDevice *hardware[MAX_GPUS];  // by device id
} Offered;

// The last five are the arguments of GetSupportedDevices.
MUST_USE Status offer_devices(OrtEpFactory *factory, Offered *offered,
                              const OrtHardwareDevice *const *hardware, size_t hardware_count,
                              OrtEpDevice **out_devices, size_t most, size_t *out_count);

// The id of the device that keeps the tensors of a session on `hardware`, or NO_DEVICE_TENSORS.
int tensor_device_of(const Offered *offered, const OrtHardwareDevice *hardware);
