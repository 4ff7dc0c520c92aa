// NVRTC, loaded at run time. Any thread may call these.
#pragma once

#include "base/status.h"

MUST_USE Status nvrtc_load(void);
// The source may include our kernels' files. The caller frees the binary.
MUST_USE Status nvrtc_compile(const char *name, const char *source, int architecture,
                              void **out_binary, size_t *out_size);
