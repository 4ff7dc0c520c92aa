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

static Status record_tracks(Launch *launch, const Schedule *schedule) {
  Frontier *ends = calloc(schedule->steps.count, sizeof *ends), tracks[MOST_TRACKS];
  if (!ends) return out_of_memory();
  Recorder *recorder = launch->recorder;
  for (int track = 0; track < MOST_TRACKS; track++) tracks[track] = recorder->before;
  Status status = OK;
  for (int n = 0; !status && n < schedule->steps.count; n++) {
    const Step *step = schedule->steps.items[n];
    recorder->track = step->track;
    recorder->before = tracks[step->track];
    for (int other = 0; other < MOST_TRACKS; other++)
      if (step->awaits.steps[other])
        frontier_join(&recorder->before, &ends[step->awaits.steps[other] - 1]);
    status = launch_step(launch, schedule, step);
    tracks[step->track] = ends[n] = recorder->before;
  }
  for (int track = 0; track < MOST_TRACKS; track++)
    frontier_join(&recorder->before, &tracks[track]);
  free(ends);
  return status;
}

Status launch_steps(Launch *launch, const Schedule *schedule, int first, int end) {
  // Without a graph the host is what holds short kernels up, so they keep to one stream.
  if (launch->recorder && schedule->tracks > 1 && end - first == schedule->steps.count)
    return record_tracks(launch, schedule);
  for (int n = first; n < end; n++) TRY(launch_step(launch, schedule, schedule->steps.items[n]));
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
  if (variant->cluster[0])
    attributes[config.numAttrs++] = (CUlaunchAttribute){
        CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        .value.clusterDim = {variant->cluster[0], variant->cluster[1], variant->cluster[2]}};
  if (variant->needs_cache)
    attributes[config.numAttrs++] = (CUlaunchAttribute){
        CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, .value.sharedMemCarveout = 0};
  bool starts_early = launch->target->gpu->architecture >= 90;
  if (launch->recorder)
    return record_kernel(launch->recorder, module_function(variant->module), &config, parameter,
                         starts_early);
  if (launch->after_kernel && starts_early)
    attributes[config.numAttrs++] =
        (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                            .value.programmaticStreamSerializationAllowed = 1};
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
