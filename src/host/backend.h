// The back end for devices that work in the host's memory. It runs a plan as the CPU's own steps,
// or as a tape of MLX, with Metal's lowerings if the device has them.
#pragma once

#include "runtime/backend.h"

MUST_USE Status host_backend_create(const Options *options, Logger logger, Backend **out_backend);
// The same back end on MLX_METAL, or on a given stream of the CPU.
MUST_USE Status host_backend_create_on(int device, const Options *options, Logger logger,
                                       Backend **out_backend);
