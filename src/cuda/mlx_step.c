// A stretch of plain MLX as a step. MLX reads our buffers in place, and its results are copied into
// ours.
#include <pthread.h>
#include <stdlib.h>

#include "cuda/launch.h"
#include "cuda/scheduler.h"
#include "mlx/tape.h"

// The step's words: the address of each argument, then the address and bytes of each result.
typedef struct {
  const Tape *tape;
  int args, results;
} Stretch;

// MLX runs whatever it finds in its disk cache, which by default all users share, and it neither
// locks nor checks its entries. A folder that cannot be made turns that cache off.
static void disable_disk_cache(void) { setenv("MLX_PTX_CACHE_DIR", "/dev/null/none", 0); }

void add_mlx_step(Scheduler *s, const Region *region, Buffer *const *results) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, disable_disk_cache);
  Graph *g = s->g;
  s->schedule->launches = sym_plus(g, s->schedule->launches, MOST_RECORDED_LAUNCHES + 1);
  Step *step = add_step(s, "mlx", region->results.items[0], launch_mlx_step);
  step->data = arena_copy(
      g->arena, &(Stretch){tape_create(g, region), region->args.count, region->results.count},
      sizeof(Stretch));
  FOR_EACH (arg, region->args) add_operand(s, step, address_of(s, *arg));
  for (int i = 0; i < region->results.count; i++) {
    add_operand(s, step, buffer_address(s, results[i]));
    add_operand(s, step, number_operand(node_bytes(g, region->results.items[i])));
  }
}

typedef struct {
  Launch *launch;
  const Stretch *stretch;
  const uint64_t *places;
} Delivery;

// On the MLX thread, which frees the results afterwards.
static Status deliver(void *context, void *const *results) {
  const Delivery *d = context;
  TRY(gpu_enter(d->launch->target->gpu));
  Status status = OK;
  for (size_t i = 0; !status && i < (size_t)d->stretch->results; i++)
    status =
        launch_copy(d->launch, device_pointer(d->places[2 * i]), results[i], d->places[2 * i + 1]);
  if (!status) status = CU(cuStreamSynchronize, d->launch->stream);
  gpu_leave();
  return status;
}

Status launch_mlx_step(Launch *launch, const Step *step, uint64_t *words) {
  const Stretch *stretch = step->data;
  Delivery delivery = {launch, stretch, words + stretch->args};
  void *args[MAX_OPERANDS];
  for (int i = 0; i < stretch->args; i++) args[i] = device_pointer(words[i]);
  const Target *target = launch->target;
  TapeRun run = {
      stretch->tape,
      launch->bindings,
      args,
      MLX_BUILD_CUDA,
      target->gpu->index,
      target->options,
      (size_t)min64(target->options->memory_limit_bytes, (int64_t)target->gpu->memory_bytes),
      .deliver = deliver,
      .context = &delivery};
  TRY(CU(cuStreamSynchronize, launch->stream));
  return tape_run(&run);
}
