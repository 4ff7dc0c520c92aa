// With the option device_tensors, ONNX Runtime keeps tensors in our memory: it gets an allocator
// and a data transfer. Both last as long as the process, as tensors may. On MLX's CPU that memory
// is the host's, but ONNX Runtime treats it as a GPU's all the same.
#pragma once

#include "ep/api.h"
#include "ep/gpu.h"

// `gpu` is NULL for MLX's CPU, here and below.
MUST_USE Status device_memory_info(Gpu *gpu, const OrtMemoryInfo **out_info);
bool has_device_memory(const Gpu *gpu);

OrtAllocator *device_allocator(
    const OrtMemoryInfo *info);  // NULL if it is no device memory of ours
OrtDataTransferImpl *device_transfer(void);

// Whether the value's elements, at `data`, are out of the host's reach. Small device tensors are
// not.
bool is_on_device(const OrtValue *value, const void *data);
// Other libraries may share a device tensor. This waits for their work on the GPU that holds it,
// and sets `*out_has_waited` if the value is one.
MUST_USE Status await_device_tensor(const OrtValue *value, bool *out_has_waited);
// Stands around the making of a run's output.
void expect_output(bool is_expected);
