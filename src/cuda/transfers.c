#include "cuda/transfers.h"

#include <string.h>

#include "cuda/pinned.h"
#include "cuda/staging.h"

enum {
  MOST_KERNEL_UPLOAD = 1 << 20,
  MOST_KERNEL_DOWNLOAD = 2 << 20,
  MOST_STAGED = 32 << 20,  // each way; the driver copies larger tensors from where they are
  TRANSFER_BYTES_PER_BLOCK = 4096,
};

static void measure(Side *side, size_t most_by_kernel) {
  for (const Memory *memory = side->memories; memory < side->memories + side->count; memory++) {
    if (memory->on_device) continue;
    side->on_host++;
    side->bytes += align_up(memory->bytes, BUFFER_ALIGNMENT);
    side->largest = (size_t)max64((int64_t)side->largest, (int64_t)memory->bytes);
  }
  side->by_kernel &= side->on_host && side->bytes <= most_by_kernel;
}

static size_t staged_bytes(const Side *side) {
  return side->bytes <= MOST_STAGED ? side->bytes : 0;
}

static void locate(Side *side, char *device, char *staging) {
  side->device = device;
  side->staging = staged_bytes(side) ? staging : NULL;
  for (int i = 0; i < side->count; i++) {
    side->addresses[i] = side->memories[i].on_device ? side->memories[i].data : device;
    if (!side->memories[i].on_device) device += align_up(side->memories[i].bytes, BUFFER_ALIGNMENT);
  }
}

static char *staged(const Side *side, int index) {
  return side->staging + ((char *)side->addresses[index] - side->device);
}

// Where the GPU puts a host result.
static void *landing(const Side *down, int index) {
  const Memory *memory = &down->memories[index];
  return !down->staging || pinned_contains(memory->data, memory->bytes) ? memory->data
                                                                        : staged(down, index);
}

Status place_sides(DeviceFrame *frame, size_t buffers, Side *up, Side *down) {
  measure(up, MOST_KERNEL_UPLOAD);
  measure(down, MOST_KERNEL_DOWNLOAD);
  down->by_kernel &= down->on_host <= MOST_TRANSFERS;
  bool lands_directly = true;
  for (const Memory *memory = down->memories; memory < down->memories + down->count; memory++)
    lands_directly &= memory->on_device || pinned_contains(memory->data, memory->bytes);
  TRY(frame_reserve(frame, buffers + up->bytes + down->bytes,
                    staged_bytes(up) + (lands_directly ? 0 : staged_bytes(down))));
  locate(up, frame->arena + buffers, frame->staging);
  locate(down, up->device + up->bytes, lands_directly ? NULL : frame->staging + staged_bytes(up));
  for (int i = 0, next = 0; down->by_kernel && i < down->count; i++)
    if (!down->memories[i].on_device)
      frame->mailbox->downloads[next++] =
          (Transfer){landing(down, i), down->addresses[i], down->memories[i].bytes};
  return OK;
}

static size_t slice_start(Slice slice, const Memory *memory) {
  return slice.entries ? memory->bytes / slice.entries * slice.first : 0;
}

static size_t slice_bytes(Slice slice, const Memory *memory) {
  return slice.entries ? memory->bytes / slice.entries * (slice.end - slice.first) : memory->bytes;
}

Status upload(Launch *launch, const Side *up, int index) {
  const Memory *memory = &up->memories[index];
  if (memory->on_device) return OK;
  size_t start = slice_start(launch->slice, memory), bytes = slice_bytes(launch->slice, memory);
  char *to = (char *)up->addresses[index] + start, *from = (char *)memory->data + start;
  if (up->by_kernel) {
    stage_at_once(staged(up, index), from, bytes);
    return OK;
  }
  return !up->staging || pinned_contains(from, bytes)
             ? launch_copy(launch, to, from, bytes)
             : upload_through(launch, to, staged(up, index) + start, from, bytes);
}

Status download(Launch *launch, const Side *down, int index) {
  const Memory *memory = &down->memories[index];
  if (memory->on_device || down->by_kernel) return OK;
  size_t start = slice_start(launch->slice, memory);
  return launch_copy(launch, (char *)landing(down, index) + start,
                     (char *)down->addresses[index] + start, slice_bytes(launch->slice, memory));
}

static Status launch_transfer(Launch *launch, const DeviceFrame *frame, Transfer single,
                              const Transfer *table, int count) {
  struct {
    Transfer single;
    const Transfer *table;
  } parameter = {single, table};
  unsigned grid[] = {(unsigned)ceil_div((int64_t)single.bytes, TRANSFER_BYTES_PER_BLOCK), count, 1};
  return launch_kernel(launch, &frame->backend->transfer, grid, &parameter);
}

Status launch_upload_kernel(Launch *launch, const DeviceFrame *frame, const Side *up) {
  if (!up->by_kernel) return OK;
  return launch_transfer(launch, frame, (Transfer){up->device, up->staging, up->bytes}, NULL, 1);
}

Status launch_download_kernel(Launch *launch, const DeviceFrame *frame, const Side *down) {
  if (!down->by_kernel) return OK;
  return launch_transfer(launch, frame, (Transfer){.bytes = down->largest},
                         frame->mailbox->downloads, down->on_host);
}

void deliver_staged_results(const Side *down) {
  for (int i = 0; i < down->count; i++) {
    const Memory *memory = &down->memories[i];
    if (!memory->on_device && landing(down, i) != memory->data)
      memcpy(memory->data, landing(down, i), memory->bytes);
  }
}
