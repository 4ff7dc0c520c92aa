// One run of a segment: its host tensors go up, its steps run, and its host results come down.
//
// Host tensors get a place in the arena, behind the schedule's buffers. Small ones travel by a
// kernel that reads or writes pinned memory, inside the graph, which costs less than a copy. The
// caller's addresses change from run to run, so they reach that kernel through the mailbox.
#include <stdlib.h>
#include <string.h>

#include "cuda/frame.h"
#include "cuda/pinned.h"
#include "cuda/staging.h"
#include "ir/build.h"

enum {
  MOST_KERNEL_UPLOAD = 256 << 10,
  MOST_KERNEL_DOWNLOAD = 2 << 20,
  MOST_STAGED = 32 << 20,  // each way; the driver copies larger tensors from where they are
  TRANSFER_BYTES_PER_BLOCK = 4096,
  MOST_RECORDED_LAUNCHES = 20000,
};

// The host tensors of one direction, which lie one after another in the arena and in staging.
typedef struct {
  const Memory *memories;
  void **addresses;  // on the device, of all tensors
  int count, on_host;
  size_t bytes, largest;
  char *device, *staging;  // `staging` is NULL if they are too large for it
  bool by_kernel;
} Side;

typedef struct {
  DeviceFrame *frame;
  const Executable *executable;
  Side up, down;
  bool times_steps;
} Run;

static Side measure(const Memory *memories, int count, void **addresses, size_t most_by_kernel) {
  Side side = {memories, addresses, count};
  for (int i = 0; i < count; i++) {
    if (memories[i].on_device) continue;
    side.on_host++;
    side.bytes += align_up(memories[i].bytes, BUFFER_ALIGNMENT);
    side.largest = (size_t)max64((int64_t)side.largest, (int64_t)memories[i].bytes);
  }
  side.by_kernel = side.on_host && side.bytes <= most_by_kernel;
  return side;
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

static Status upload(Launch *launch, const Side *up) {
  for (int i = 0; i < up->count; i++) {
    const Memory *memory = &up->memories[i];
    if (memory->on_device) continue;
    if (up->by_kernel) {
      memcpy(staged(up, i), memory->data, memory->bytes);
    } else if (!up->staging || pinned_contains(memory->data, memory->bytes)) {
      TRY(launch_copy(launch, up->addresses[i], memory->data, memory->bytes));
    } else {
      TRY(upload_through(launch, up->addresses[i], staged(up, i), memory->data, memory->bytes));
    }
  }
  return OK;
}

// Where the GPU puts a host result.
static void *landing(const Side *down, int index) {
  const Memory *memory = &down->memories[index];
  return !down->staging || pinned_contains(memory->data, memory->bytes) ? memory->data
                                                                        : staged(down, index);
}

static Status launch_transfer(Launch *launch, const Run *run, Transfer single,
                              const Transfer *table, int count) {
  if (launch->mode == LAUNCH_LIFT) return OK;
  struct {
    Transfer single;
    const Transfer *table;
  } parameter = {single, table};
  unsigned grid[] = {(unsigned)ceil_div((int64_t)single.bytes, TRANSFER_BYTES_PER_BLOCK), count, 1};
  return launch_kernel(launch, &run->frame->backend->transfer, grid, &parameter);
}

static Status enqueue(Launch *launch, void *context) {
  const Run *run = context;
  const Side *up = &run->up, *down = &run->down;
  if (up->by_kernel)
    TRY(launch_transfer(launch, run, (Transfer){up->device, up->staging, up->bytes}, NULL, 1));
  if (launch->times) TRY(step_times_mark(launch->times, launch->stream, NULL));
  TRY(launch_schedule(launch, run->executable->schedule));
  if (!down->by_kernel) return OK;
  return launch_transfer(launch, run, (Transfer){.bytes = down->largest},
                         run->frame->mailbox->downloads, down->on_host);
}

static Status launch_or_replay(Run *run, Launch *launch, uint64_t *key) {
  const Executable *executable = run->executable;
  const Options *options = launch->target->options;
  if (run->times_steps) launch->times = &run->frame->times;
  if (!options->enable_compile || run->times_steps ||
      sym_eval(executable->schedule->launches, launch->bindings) > MOST_RECORDED_LAUNCHES)
    return enqueue(launch, run);
  if (*options->gpu_capture && run->frame->backend->evaluations++ == options->gpu_capture_eval)
    return frame_capture(run->frame, launch, options->gpu_capture, enqueue, run);
  // The addresses of the tensors stand at the head of the key already.
  int words = executable->args + executable->results;
  key[words++] = executable->id;
  memcpy(key + words, launch->bindings->variables,
         executable->symbols->variable_count * sizeof *key);
  return frame_launch(run->frame, launch, key, words + executable->symbols->variable_count, enqueue,
                      run);
}

static Status reserve_scratch(DeviceFrame *frame, int words) {
  if (words <= frame->scratch_words) return OK;
  free(frame->scratch);
  frame->scratch = calloc(words, sizeof *frame->scratch);
  frame->scratch_words = frame->scratch ? words : 0;
  return frame->scratch ? OK : out_of_memory();
}

static Status start(Run *run, const Call *call) {
  DeviceFrame *frame = run->frame;
  const Executable *executable = run->executable;
  TRY(reserve_scratch(
      frame, executable->args + executable->results + 1 + executable->symbols->variable_count));
  void **addresses = (void **)frame->scratch;
  Side *up = &run->up, *down = &run->down;
  *up = measure(call->args, executable->args, addresses, MOST_KERNEL_UPLOAD);
  *down = measure(call->results, executable->results, addresses + up->count, MOST_KERNEL_DOWNLOAD);
  down->by_kernel &= down->on_host <= MOST_TRANSFERS;
  size_t buffers = (size_t)sym_eval(executable->schedule->bytes, call->bindings);
  bool lands_directly = true;
  for (int i = 0; i < down->count; i++)
    lands_directly &= call->results[i].on_device ||
                      pinned_contains(call->results[i].data, call->results[i].bytes);
  TRY(frame_reserve(frame, buffers + up->bytes + down->bytes,
                    staged_bytes(up) + (lands_directly ? 0 : staged_bytes(down))));
  locate(up, frame->arena + buffers, frame->staging);
  locate(down, up->device + up->bytes, lands_directly ? NULL : frame->staging + staged_bytes(up));

  Launch launch = {&frame->backend->target, frame->stream, LAUNCH_DIRECTLY,
                   call->bindings,          frame->arena,  up->addresses,
                   down->addresses,         frame->status};
  frame->busy = true;
  TRY(upload(&launch, up));
  for (int i = 0, next = 0; down->by_kernel && i < down->count; i++)
    if (!call->results[i].on_device)
      frame->mailbox->downloads[next++] =
          (Transfer){landing(down, i), down->addresses[i], call->results[i].bytes};
  TRY(launch_or_replay(run, &launch, frame->scratch));
  for (int i = 0; !down->by_kernel && i < down->count; i++)
    if (!call->results[i].on_device)
      TRY(launch_copy(&launch, landing(down, i), down->addresses[i], call->results[i].bytes));
  return OK;
}

Status frame_run(DeviceFrame *frame, const Executable *executable, const Call *call) {
  Timeline *timeline = frame->backend->base.timeline;
  Run run = {frame, executable, .times_steps = call->out_device_time && timeline->kernel_listeners};
  Status status = start(&run, call);
  if (status) {
    driver.cuStreamSynchronize(frame->stream);  // the host tensors may go away now
    return status;
  }
  if (!run.up.on_host && !run.down.on_host && !call->out_device_time) return OK;
  TRY(frame_wait(frame));
  if (run.times_steps) TRY(step_times_report(&frame->times, timeline, call->out_device_time));
  for (int i = 0; i < run.down.count; i++)
    if (!call->results[i].on_device && landing(&run.down, i) != call->results[i].data)
      memcpy(call->results[i].data, landing(&run.down, i), call->results[i].bytes);
  return OK;
}

Status frame_wait(DeviceFrame *frame) {
  if (!frame->busy) return OK;
  frame->busy = false;
  TRY(CU(cuStreamSynchronize, frame->stream));
  Failure failure = frame->mailbox->failure;
  if (!failure.what) return OK;
  frame->mailbox->failure.what = NULL;
  TRY(CU(cuMemsetD32Async, device_address(frame->status), 0, 1, frame->stream));
  return annotate(check_failure(failure.what, failure.value, failure.limit), "%s", failure.origin);
}
