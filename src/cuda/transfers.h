// How the host tensors of a run travel. They get a place in the arena, behind the schedule's
// buffers. Small ones go by a kernel that reads or writes pinned memory, inside the graph, which
// costs less than a copy. The caller's addresses change from run to run, so they reach that kernel
// through the mailbox.
#pragma once

#include "cuda/frame.h"

// The tensors of one direction. Those on the host lie one after another in the arena and in
// staging.
typedef struct Side {
  const Memory *memories;
  void **addresses;  // on the device, of all tensors
  int count, on_host;
  size_t bytes, largest;
  char *device, *staging;  // `staging` is NULL if they are too large for it
  bool by_kernel;
} Side;

// The caller has set `memories`, `addresses`, `count`, and `by_kernel` if that is allowed.
// `buffers` are the bytes of the arena that the schedule takes.
MUST_USE Status place_sides(DeviceFrame *frame, size_t buffers, Side *up, Side *down);

// Of one tensor, or of the launch's slice of it. They do nothing for one on the device, and only
// prepare what the kernel takes.
MUST_USE Status upload(Launch *launch, const Side *up, int index);
MUST_USE Status download(Launch *launch, const Side *down, int index);
// These do nothing unless the side goes by kernel.
MUST_USE Status launch_upload_kernel(Launch *launch, const DeviceFrame *frame, const Side *up);
MUST_USE Status launch_download_kernel(Launch *launch, const DeviceFrame *frame, const Side *down);

void deliver_staged_results(const Side *down);  // once the GPU has finished
