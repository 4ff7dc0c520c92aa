// How busy a GPU is, as NVIDIA's management library reports it.
#pragma once

#include "cuda/driver.h"

// The share of the driver's last sampling period in which some kernel ran, of any process. Returns
// false where that is not reported, as on a partitioned GPU.
bool cuda_utilization(const Gpu *gpu, int *out_percent);
