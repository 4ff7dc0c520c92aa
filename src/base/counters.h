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
  _Atomic(int64_t) peak_device_bytes;
} Counters;

extern Counters counters;

// Call it after `device_bytes` has grown.
void counters_note_peak(void);
