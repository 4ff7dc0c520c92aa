// Putting the steps of a schedule on a stream, or into a graph.
#pragma once

#include "cuda/recorder.h"
#include "cuda/timing.h"

// The entries from `first` to before `end`, of a batch of `entries`; all zeros for no slice.
typedef struct Slice {
  int64_t first, end, entries;
} Slice;

struct Launch {
  const Target *target;
  CUstream stream;
  Bindings *bindings;
  char *arena;
  void *const *args, *const *results;
  void *status;        // the frame's status word, on the device
  bool after_kernel;   // the last work on the stream is a kernel of ours
  Recorder *recorder;  // if set, kernels go there and not on the stream
  StepTimes *times;    // or NULL
  Slice slice;
  Bindings *whole;  // they lay the buffers out; `bindings` differ from them in a slice
};

MUST_USE Status launch_schedule(Launch *launch, const Schedule *schedule);
MUST_USE Status launch_steps(Launch *launch, const Schedule *schedule, int first, int end);

// `parameter` is the kernel's one argument.
MUST_USE Status launch_kernel(Launch *launch, const Variant *variant, const unsigned *grid,
                              void *parameter);
MUST_USE Status launch_copy(Launch *launch, void *to, const void *from,
                            size_t bytes);  // never recorded
StepFunction launch_kernel_step, launch_loop_step, launch_mlx_step;
