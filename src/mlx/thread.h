// Loading a bridge, and the one thread that calls it.
//
// MLX's streams and caches belong to the thread that made them, and each thread that evaluates
// leaks a worker. So one thread of ours, which never exits, does all of it for the process.
#pragma once

#include "base/options.h"
#include "mlx/bridge.h"

// The first computes in the host's memory; on macOS that includes Metal.
typedef enum { MLX_BUILD_CPU, MLX_BUILD_CUDA, MLX_BUILD_COUNT } MlxBuild;

// Loads and verifies the bridge, once. It does not start MLX's device.
MUST_USE Status mlx_load(MlxBuild build, const MlxBridge **out_bridge);
const MlxBridge *mlx_if_started(MlxBuild build);  // or NULL

// Runs `job` on the MLX thread and waits for it, first starting that build if need be.
// `options` count only then, and may be NULL if it has started.
MUST_USE Status mlx_run(MlxBuild build, const Options *options,
                        Status (*job)(const MlxBridge *mlx, void *context), void *context);

// A bridge's message as a status.
MUST_USE Status mlx_status(const char *message);
