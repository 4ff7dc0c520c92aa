// What this process has done and holds, over all sessions.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

typedef struct Counters {
  _Atomic(int64_t) lowerings;  // segments traced and compiled
  _Atomic(int64_t) replays;    // launches of a recorded CUDA graph
  _Atomic(int64_t) kernels_compiled;
  _Atomic(int64_t) pinned_bytes;
  _Atomic(int64_t) device_bytes;  // ours; MLX counts its own
} Counters;

extern Counters counters;
