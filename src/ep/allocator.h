// The allocator from which ONNX Runtime takes the results of a GPU session. It counts as CPU
// memory, so nothing is copied to or from it, and it lasts as long as the process, as results may.
#pragma once

#include "ep/api.h"

MUST_USE Status result_memory_info(const OrtMemoryInfo **out_info);
OrtAllocator *result_allocator(void);
