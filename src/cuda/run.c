// One run of a segment: its host tensors go up, its steps run, and its host results come down.
#include <nvtx3/nvToolsExt.h>
#include <stdlib.h>

#include "cuda/decoding.h"
#include "cuda/slices.h"
#include "cuda/transfers.h"

// Words of a key besides the addresses and variables: the executable, and the piece.
enum { KEY_WORDS = 5 };

typedef struct {
  DeviceFrame *frame;
  const Executable *executable;
  Side up, down;
  bool times_steps, writes_to_host;
  Pieces pieces;
  const Piece *piece;  // the one being launched
} Run;

static const Piece *last_piece(const Run *run) { return &run->pieces.items[run->pieces.count - 1]; }

static Status enqueue(Launch *launch, void *context) {
  const Run *run = context;
  const Piece *piece = run->piece;
  if (piece == run->pieces.items) TRY(launch_upload_kernel(launch, run->frame, &run->up));
  if (launch->times) TRY(step_times_mark(launch->times, launch->stream, NULL));
  TRY(launch_steps(launch, run->executable->schedule, piece->first_step, piece->end_step));
  if (piece != last_piece(run) || run->writes_to_host) return OK;
  return launch_download_kernel(launch, run->frame, &run->down);
}

static Status launch_or_replay(Run *run, Launch *launch) {
  const Executable *executable = run->executable;
  const Options *options = launch->target->options;
  if (run->times_steps) launch->times = &run->frame->times;
  if (!options->enable_compile || run->times_steps ||
      sym_eval(executable->schedule->launches, launch->bindings) > MOST_RECORDED_LAUNCHES)
    return enqueue(launch, run);
  if (*options->gpu_capture && run->frame->backend->evaluations++ == options->gpu_capture_eval)
    return frame_capture(run->frame, launch, options->gpu_capture, enqueue, run);
  // The addresses of the tensors stand at the head of the key already.
  uint64_t *key = run->frame->scratch;
  int words = executable->args + executable->results;
  const Piece *piece = run->piece;
  const uint64_t own[KEY_WORDS] = {executable->id, piece->first_step, piece->end_step,
                                   piece->slice.first, piece->slice.end};
  for (int i = 0; i < KEY_WORDS; i++) key[words++] = own[i];
  for (int i = 0; i < executable->symbols->variable_count; i++)
    if (executable->is_read[i]) key[words++] = launch->whole->variables[i];
  return frame_launch(run->frame, launch, key, words, enqueue, run);
}

static Status reserve_scratch(DeviceFrame *frame, int words) {
  if (words <= frame->scratch_words) return OK;
  free(frame->scratch);
  frame->scratch = calloc(words, sizeof *frame->scratch);
  frame->scratch_words = frame->scratch ? words : 0;
  return frame->scratch ? OK : out_of_memory();
}

// Whether the argument goes up slice by slice.
static bool goes_in_slices(const Run *run, int arg) {
  return run->pieces.items[0].uploads && run->executable->schedule->stages.is_sliced[arg];
}

static Status launch_piece(Run *run, Launch launch) {
  DeviceFrame *frame = run->frame;
  const Piece *piece = run->piece;
  launch.slice = piece->slice;
  if (piece->slice.entries) {
    TRY(bind_slice(frame, run->executable, launch.whole, piece->slice));
    launch.bindings = &frame->slice_bindings;
  }
  Launch copies = launch;
  if (piece->uploads) {
    copies.stream = frame->up_stream;
    for (int i = 0; i < run->up.count; i++)
      if (goes_in_slices(run, i)) TRY(upload(&copies, &run->up, i));
    TRY(frame_hand_over(frame, frame->up_stream, frame->stream));
  }
  TRY(launch_or_replay(run, &launch));
  if (!piece->downloads) return OK;
  copies.stream = frame->down_stream;
  TRY(frame_hand_over(frame, frame->stream, frame->down_stream));
  for (int i = 0; i < run->down.count; i++) TRY(download(&copies, &run->down, i));
  return OK;
}

// A thin layer that stores the only host result can write it to the caller's pinned memory, while
// its weights are still coming. The graph then holds that address, so it must be one that recurs.
static void choose_writing_to_host(Run *run) {
  Side *down = &run->down;
  int result = final_thin_result(run->executable->schedule);
  if (result < 0 || !down->by_kernel || down->staging || down->on_host > 1) return;
  Memory memory = down->memories[result];
  if (memory.on_device || (uintptr_t)memory.data % BUFFER_ALIGNMENT) return;
  void **last = run->frame->landings;
  run->writes_to_host = memory.data == last[0] || memory.data == last[1];
  last[1] = last[0], last[0] = memory.data;
  if (run->writes_to_host) down->addresses[result] = memory.data;
}

static Status start(Run *run, const Call *call) {
  DeviceFrame *frame = run->frame;
  const Executable *executable = run->executable;
  TRY(reserve_scratch(frame, executable->args + executable->results + KEY_WORDS +
                                 executable->symbols->variable_count));
  TRY(cut_into_pieces(frame, executable, call, &run->pieces));
  bool slices_up = run->pieces.items[0].uploads, slices_down = last_piece(run)->downloads;
  void **addresses = (void **)frame->scratch;
  Side *up = &run->up, *down = &run->down;
  *up = (Side){call->args, addresses, executable->args, .by_kernel = !slices_up};
  *down =
      (Side){call->results, addresses + up->count, executable->results, .by_kernel = !slices_down};
  TRY(place_sides(frame, (size_t)sym_eval(executable->schedule->bytes, call->bindings), up, down));
  choose_writing_to_host(run);

  Launch launch = {
      &frame->backend->target, frame->stream,   call->bindings, frame->arena,
      up->addresses,           down->addresses, frame->status,  .whole = call->bindings};
  if (slices_up && frame->busy) TRY(frame_hand_over(frame, frame->stream, frame->up_stream));
  frame->busy = true;
  for (int i = 0; i < up->count; i++)
    if (!goes_in_slices(run, i)) TRY(upload(&launch, up, i));
  for (run->piece = run->pieces.items; run->piece <= last_piece(run); run->piece++)
    TRY(launch_piece(run, launch));
  if (slices_down) return CU(cuStreamSynchronize, frame->down_stream);
  for (int i = 0; i < down->count; i++) TRY(download(&launch, down, i));
  return OK;
}

Status frame_run(DeviceFrame *frame, const Executable *executable, const Call *call) {
  Timeline *timeline = frame->backend->base.timeline;
  Run run = {frame, executable, .times_steps = call->out_device_time && timeline->kernel_listeners};
  nvtxRangePushA("mlx.eval");
  Status status = start(&run, call);
  nvtxRangePop();
  if (status) {  // the host tensors may go away now
    const CUstream streams[] = {frame->up_stream, frame->stream, frame->down_stream};
    for (int i = 0; i < COUNT_OF(streams); i++)
      if (streams[i]) driver.cuStreamSynchronize(streams[i]);
    return status;
  }
  if (!run.up.on_host && !run.down.on_host && !call->out_device_time) return OK;
  TRY(frame_wait(frame));
  if (run.times_steps) TRY(step_times_report(&frame->times, timeline, call->out_device_time));
  deliver_staged_results(&run.down);
  return OK;
}
