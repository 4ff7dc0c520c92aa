// The back end that runs every node as plain MLX on the CPU.
#pragma once

#include "runtime/backend.h"

MUST_USE Status mlx_backend_create(const Options *options, Logger logger, Backend **out_backend);
