#include "cuda/launch.h"

#include <inttypes.h>

enum { MOST_BLOCKS_YZ = 65535 };

static uint64_t operand_word(const Launch *launch, const Operand *operand) {
  const Buffer *buffer = operand->buffer;
  uint64_t word = (uint64_t)sym_eval(operand->value, launch->bindings);
  if (!buffer) return word;
  switch (buffer->place) {
    case IN_ARENA:
      return word + device_address(launch->arena) + sym_eval(buffer->offset, launch->bindings);
    case IN_ARGUMENT: return word + device_address(launch->args[buffer->index]);
    case IN_RESULT: return word + device_address(launch->results[buffer->index]);
    default: return word + device_address(buffer->constant->device);
  }
}

Status launch_schedule(Launch *launch, const Schedule *schedule) {
  uint64_t
      words[1 + MAX_OPERANDS];  // a kernel's Args: the status word's address, then the operands
  words[0] = device_address(launch->status);
  FOR_EACH (each, schedule->steps) {
    const Step *step = *each;
    if (launch->mode == LAUNCH_LIFT && step->launch != launch_mlx_step &&
        step->launch != launch_loop_step)
      continue;
    for (int i = 0; i < step->operands.count; i++)
      words[1 + i] = operand_word(launch, &step->operands.items[i]);
    char *arena = launch->arena;
    if (step->launch == launch_loop_step)
      launch->arena += sym_eval(schedule->own_bytes, launch->bindings);
    Status status = step->launch(launch, step, words + 1);
    launch->arena = arena;
    if (!status && launch->times) status = step_times_mark(launch->times, launch->stream, step);
    if (launch->times) launch->after_kernel = false;
    if (status)
      return status->code == STATUS_INVALID ? status : annotate(status, "%s", step->origin);
  }
  return OK;
}

// On Hopper and later a kernel starts while the one before it ends, and waits in `await_inputs`.
Status launch_kernel(Launch *launch, const Variant *variant, const unsigned *grid,
                     void *parameter) {
  CUlaunchAttribute attributes[2];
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
