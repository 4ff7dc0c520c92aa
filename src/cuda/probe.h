// Proof that a GPU computes: a kernel is compiled, run, and its result read.
#pragma once

#include "cuda/driver.h"

// Once it has succeeded for a GPU, it runs nothing again. It does not load MLX.
MUST_USE Status cuda_probe(const Gpu *gpu);
