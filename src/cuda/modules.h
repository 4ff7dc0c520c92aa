// Kernels from source: compiled by NVRTC or found on disk, and shared by all plans of the process.
// Any thread may call these.
#pragma once

#include "base/kernel_files.h"
#include "cuda/driver.h"

typedef struct Module Module;

// A reference to the kernel `name` of `source`, which is not loaded yet if it is new.
MUST_USE Status module_acquire(const Gpu *gpu, const char *name, const char *source,
                               int shared_bytes, Module **out_module);
void module_release(Module *module);  // accepts NULL

// Loads those that are not loaded, in parallel. The list may have repeats.
MUST_USE Status modules_load(Module *const *modules, int count);
CUfunction module_function(const Module *module);
