// The back end that runs every node as plain MLX on the CPU.
#pragma once

#include "runtime/backend.h"

MUST_USE Status mlx_backend_create(const Options *options, Logger logger, Backend **out_backend);
// The same back end on MLX_METAL, or on a given stream of the CPU.
MUST_USE Status mlx_backend_create_on(int device, const Options *options, Logger logger,
                                      Backend **out_backend);
