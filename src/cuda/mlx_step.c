// A stretch of plain MLX as a step. MLX reads our buffers in place, and its results are copied into
// ours. For a capture, the graph that MLX would have launched becomes a child of ours.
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

static Status copy_results(const Delivery *d, void *const *results) {
  for (size_t i = 0; i < (size_t)d->stretch->results; i++)
    TRY(launch_copy(d->launch, device_pointer(d->places[2 * i]), results[i], d->places[2 * i + 1]));
  return OK;
}

// On the MLX thread, which frees the results afterwards.
static Status deliver(void *context, void *const *results) {
  const Delivery *d = context;
  TRY(gpu_enter(d->launch->target->gpu));
  Status status = copy_results(d, results);
  if (!status) status = CU(cuStreamSynchronize, d->launch->stream);
  gpu_leave();
  return status;
}

static Status note_result(void *context, void *const *results) {
  ((struct LiftedStep *)context)->result = results[0];
  return OK;
}

static Status lift(Lifted *lifted, TapeRun *run) {
  struct LiftedStep *steps = realloc(lifted->steps, (lifted->count + 1) * sizeof *steps);
  if (!steps) return out_of_memory();
  lifted->steps = steps;
  struct LiftedStep *step = &steps[lifted->count++];
  *step = (struct LiftedStep){0};
  MlxGraph *graph = run->graph = &step->graph;
  TRY(CU(cuGraphCreate, (CUgraph *)&graph->graph, 0));
  run->deliver = note_result;
  run->context = step;
  TRY(tape_run(run));
  if (!graph->edges) return OK;
  return CU(cuGraphAddDependencies, graph->graph, (const CUgraphNode *)graph->from,
            (const CUgraphNode *)graph->to, NULL, graph->edges);
}

static Status capture_child(const Delivery *d) {
  const struct LiftedStep *step = &d->launch->lifted->steps[d->launch->lifted->next++];
  CUstream stream = d->launch->stream;
  CUstreamCaptureStatus capturing;
  CUgraph parent;
  const CUgraphNode *before;
  const CUgraphEdgeData *edges;
  size_t count;
  CUgraphNode child;
  TRY(CU(cuStreamGetCaptureInfo, stream, &capturing, NULL, &parent, &before, &edges, &count));
  TRY(CU(cuGraphAddChildGraphNode, &child, parent, before, count, step->graph.graph));
  TRY(CU(cuStreamUpdateCaptureDependencies, stream, &child, NULL, 1,
         CU_STREAM_SET_CAPTURE_DEPENDENCIES));
  return copy_results(d, &step->result);
}

Status launch_mlx_step(Launch *launch, const Step *step, uint64_t *words) {
  const Stretch *stretch = step->data;
  Delivery delivery = {launch, stretch, words + stretch->args};
  if (launch->mode == LAUNCH_CAPTURE) return capture_child(&delivery);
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
  return launch->mode == LAUNCH_LIFT ? lift(launch->lifted, &run) : tape_run(&run);
}

static Status release_recordings(const MlxBridge *mlx, void *context) {
  const Lifted *lifted = context;
  for (int i = 0; i < lifted->count; i++) mlx->release_recording(lifted->steps[i].graph.recording);
  return OK;
}

void lifted_deinit(Lifted *lifted, const Options *options) {
  for (int i = 0; i < lifted->count; i++)
    if (lifted->steps[i].graph.graph) driver.cuGraphDestroy(lifted->steps[i].graph.graph);
  if (lifted->count)
    status_free(mlx_run(MLX_BUILD_CUDA, options->cache_limit_bytes, release_recordings, lifted));
  free(lifted->steps);
  *lifted = (Lifted){0};
}
