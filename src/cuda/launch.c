#include "cuda/launch.h"

#include <inttypes.h>
#include <nvtx3/nvToolsExt.h>
#include <stdlib.h>

enum { MOST_BLOCKS_YZ = 65535 };

static uint64_t operand_word(const Launch *launch, const Operand *operand) {
  const Buffer *buffer = operand->buffer;
  uint64_t word = (uint64_t)sym_eval(operand->value, launch->bindings);
  if (!buffer) return word;
  if (buffer->is_sliced && launch->slice.first)
    word += sym_eval(buffer->bytes, launch->whole) / launch->slice.entries * launch->slice.first;
  switch (buffer->place) {
    case IN_ARENA:
      return word + device_address(launch->arena) + sym_eval(buffer->offset, launch->whole);
    case IN_ARGUMENT: return word + device_address(launch->args[buffer->index]);
    case IN_RESULT: return word + device_address(launch->results[buffer->index]);
    default: return word + device_address(buffer->constant->device);
  }
}

static Status launch_step(Launch *launch, const Schedule *schedule, const Step *step) {
  if (step->condition && !sym_eval(step->condition, launch->bindings)) return OK;
  uint64_t words[1 + MAX_OPERANDS];  // a kernel's Args: the status word, then the operands
  words[0] = device_address(launch->status);
  for (int i = 0; i < step->operands.count; i++)
    words[1 + i] = operand_word(launch, &step->operands.items[i]);
  char *arena = launch->arena;
  if (step->launch == launch_loop_step)
    launch->arena += sym_eval(schedule->own_bytes, launch->bindings);
  nvtxRangePushA(step->origin);
  Status status = step->launch(launch, step, words + 1);
  nvtxRangePop();
  launch->arena = arena;
  if (!status && launch->times) status = step_times_mark(launch->times, launch->stream, step);
  if (launch->times) launch->after_kernel = false;
  return !status || status->code == STATUS_INVALID ? status : annotate(status, "%s", step->origin);
}

// The streams and events that give a captured graph its branches.
typedef struct {
  CUstream streams[MOST_TRACKS];  // the first is the launch's own
  CUevent *marks;                 // behind the first n steps; the first also serves the final joins
} Branches;

static Status mark(CUevent *event, CUstream stream) {
  if (!*event) TRY(CU(cuEventCreate, event, CU_EVENT_DISABLE_TIMING));
  return CU(cuEventRecord, *event, stream);
}

static Status capture_branches(Launch *launch, const Schedule *schedule, Branches *b) {
  TRY(mark(&b->marks[0], b->streams[0]));
  for (int track = 1; track < schedule->tracks; track++) {
    TRY(CU(cuStreamCreate, &b->streams[track], CU_STREAM_NON_BLOCKING));
    TRY(CU(cuStreamWaitEvent, b->streams[track], b->marks[0], 0));
  }
  for (int n = 0; n < schedule->steps.count; n++) {
    const Step *step = schedule->steps.items[n];
    launch->stream = b->streams[step->track];
    for (const int *each = step->awaits.steps; each < step->awaits.steps + MOST_TRACKS; each++)
      if (*each) TRY(CU(cuStreamWaitEvent, launch->stream, b->marks[*each], 0));
    TRY(launch_step(launch, schedule, step));
    if (step->is_awaited) TRY(mark(&b->marks[n + 1], launch->stream));
  }
  for (int track = 1; track < schedule->tracks; track++) {
    TRY(mark(&b->marks[0], b->streams[track]));
    TRY(CU(cuStreamWaitEvent, b->streams[0], b->marks[0], 0));
  }
  return OK;
}

static Status capture_tracks(Launch *launch, const Schedule *schedule) {
  Branches b = {{launch->stream}, (CUevent *)calloc(schedule->steps.count + 1, sizeof(CUevent))};
  if (!b.marks) return out_of_memory();
  Status status = capture_branches(launch, schedule, &b);
  launch->stream = b.streams[0];
  for (int n = 0; n <= schedule->steps.count; n++)
    if (b.marks[n]) driver.cuEventDestroy(b.marks[n]);
  for (int track = 1; track < MOST_TRACKS; track++)
    if (b.streams[track]) driver.cuStreamDestroy(b.streams[track]);
  free((void *)b.marks);
  return status;
}

Status launch_steps(Launch *launch, const Schedule *schedule, int first, int end) {
  // Without a graph the host is what holds short kernels up, so they keep to one stream.
  if (launch->mode == LAUNCH_CAPTURE && schedule->tracks > 1 &&
      end - first == schedule->steps.count)
    return capture_tracks(launch, schedule);
  for (int n = first; n < end; n++) {
    const Step *step = schedule->steps.items[n];
    if (launch->mode != LAUNCH_LIFT || step->launch == launch_mlx_step ||
        step->launch == launch_loop_step)
      TRY(launch_step(launch, schedule, step));
  }
  return OK;
}

Status launch_schedule(Launch *launch, const Schedule *schedule) {
  return launch_steps(launch, schedule, 0, schedule->steps.count);
}

// On Hopper and later a kernel starts while the one before it ends, and waits in `await_inputs`.
Status launch_kernel(Launch *launch, const Variant *variant, const unsigned *grid,
                     void *parameter) {
  CUlaunchAttribute attributes[3];
  CUlaunchConfig config = {
      grid[0],        grid[1],    grid[2], variant->threads, 1, 1, variant->shared_bytes,
      launch->stream, attributes, 0};
  if (launch->after_kernel && launch->target->gpu->architecture >= 90)
    attributes[config.numAttrs++] =
        (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                            .value.programmaticStreamSerializationAllowed = 1};
  if (variant->cluster[0])
    attributes[config.numAttrs++] = (CUlaunchAttribute){
        CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        .value.clusterDim = {variant->cluster[0], variant->cluster[1], variant->cluster[2]}};
  if (variant->needs_cache)
    attributes[config.numAttrs++] = (CUlaunchAttribute){
        CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, .value.sharedMemCarveout = 0};
  launch->after_kernel = true;
  return CU(cuLaunchKernelEx, &config, module_function(variant->module), &parameter, NULL);
}

Status launch_copy(Launch *launch, void *to, const void *from, size_t bytes) {
  launch->after_kernel = false;
  return CU(cuMemcpyAsync, device_address(to), device_address(from), bytes, launch->stream);
}

Status launch_kernel_step(Launch *launch, const Step *step, uint64_t *words) {
  if (step->copy_from != step->copy_to && words[step->copy_from] == words[step->copy_to]) return OK;
  const Variant *variant = step->variants.items;
  while (variant->condition && !sym_eval(variant->condition, launch->bindings)) variant++;
  unsigned grid[3];
  for (int i = 0; i < 3; i++) {
    int64_t blocks = variant->grid[i] ? sym_eval(variant->grid[i], launch->bindings) : 1;
    if (!blocks) return OK;
    if (blocks > (i ? MOST_BLOCKS_YZ : INT32_MAX))
      return fail(STATUS_UNSUPPORTED, "kernel %s would need %" PRId64 " blocks on one axis",
                  variant->name, blocks);
    grid[i] = (unsigned)blocks;
  }
  return launch_kernel(launch, variant, grid, words - 1);
}
