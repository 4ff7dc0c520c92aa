// Uploading pageable memory. One thread copies about 12 GB/s and the bus carries 50, so a tensor is
// staged in pinned memory chunk by chunk, by several threads if it is large, and each chunk is sent
// while the next ones are staged.
#pragma once

#include "cuda/launch.h"

MUST_USE Status upload_through(Launch *launch, void *device, void *staging, const void *host,
                               size_t bytes);
// For a tensor that is too small to gain from that, and that a kernel then fetches.
void stage_at_once(void *staging, const void *host, size_t bytes);
