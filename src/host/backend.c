#include "host/backend.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cpu/schedule.h"
#include "metal/kernel.h"
#include "metal/lowering.h"
#include "mlx/tape.h"
#include "mlx/write_back.h"

#define CAPABILITIES_VARIABLE "ONNXRUNTIME_EP_MLX_TEST_CAPABILITIES"

typedef struct {
  Backend base;
  int device;
  const VectorCode *code;        // if it runs kernels of our own
  _Atomic(int64_t) evaluations;  // counted only for gpu_capture
} HostBackend;

static int device_of(const void *backend) { return ((const HostBackend *)backend)->device; }

static const VectorCode *code_of(const void *backend) {
  return ((const HostBackend *)backend)->code;
}

// Work is finished when each call returns.
struct DeviceFrame {
  Backend *backend;
  Pool pool;
};

struct Executable {
  const Tape *tape;
  WriteBack outputs;
  const Schedule *schedule;  // in place of the above
};

static void destroy(Backend *backend) { free(backend); }

static void arrange(const Backend *backend, Graph *g, Region *region) {
  native_arrange(g, region, device_of(backend), &backend->options, &backend->logger);
}

static bool keeps(const void *backend, Graph *g, Node *node) {
  (void)g;
  return (code_of(backend) && cpu_keeps(node)) || mlx_keeps(node, device_of(backend));
}

static Executable *compile(Backend *backend, Graph *g, const Region *region) {
  if (code_of(backend))
    return arena_copy(g->arena, &(Executable){.schedule = cpu_schedule(g, region)},
                      sizeof(Executable));
  Executable *executable = NEW(g->arena, Executable, 1);
  executable->outputs = write_back_plan(g, region);
  Region *played = &executable->outputs.region;
  if (native_is_on(device_of(backend), &backend->options)) metal_skip_scatters(g, played);
  executable->tape = tape_create(g, native_group(g, played, device_of(backend), &backend->options));
  return executable;
}

static void describe(const Executable *executable, Text *text) {
  if (executable->schedule) cpu_describe(executable->schedule, text);
  if (executable->tape) tape_describe(executable->tape, text);
}

static Status weight_create(Backend *backend, size_t bytes, void **out_device) {
  return host_allocate(device_of(backend), &backend->options, bytes, out_device);
}

static Status weight_write(Backend *backend, void *device, const void *host, size_t bytes) {
  (void)backend;
  memcpy(device, host, bytes);
  return OK;
}

static void weight_destroy(Backend *backend, void *device, size_t bytes) {
  host_free(device_of(backend), device, bytes);
}

static Status frame_create(Backend *backend, DeviceFrame **out_frame) {
  if (!(*out_frame = malloc(sizeof **out_frame))) return out_of_memory();
  **out_frame = (DeviceFrame){backend};
  return OK;
}

static void frame_destroy(DeviceFrame *frame) {
  pool_deinit(&frame->pool);
  free(frame);
}

static Status allocate(DeviceFrame *frame, size_t bytes, void **out_device) {
  return weight_create(frame->backend, bytes, out_device);
}
static void deallocate(DeviceFrame *frame, void *device, size_t bytes) {
  weight_destroy(frame->backend, device, bytes);
}
static Status copy(DeviceFrame *frame, void *to_device, Memory from) {
  return weight_write(frame->backend, to_device, from.data, from.bytes);
}

typedef struct {
  const WriteBack *plan;
  const Call *call;
} Destination;

static Status deliver(void *context, void *const *results) {
  const Destination *destination = context;
  write_back(destination->plan, destination->call, results);
  return OK;
}

static Status set_capture(const MlxBridge *mlx, void *path) {
  return annotate(mlx_status(mlx->capture(path)),
                  "option gpu_capture needs a new .gputrace path, and MTL_CAPTURE_ENABLED=1");
}

static Status run_tape(HostBackend *backend, const TapeRun *tape) {
  Options *options = &backend->base.options;
  if (!*options->gpu_capture || backend->device == MLX_CPU ||
      backend->evaluations++ != options->gpu_capture_eval)
    return tape_run(tape);
  TRY(mlx_run(MLX_BUILD_CPU, options, set_capture, options->gpu_capture));
  Status status = tape_run(tape);
  status_free(mlx_run(MLX_BUILD_CPU, options, set_capture, NULL));
  return status;
}

static Status run(DeviceFrame *frame, const Executable *executable, const Call *call) {
  if (executable->schedule)
    return cpu_run(executable->schedule, code_of(frame->backend), &frame->pool,
                   &frame->backend->options, call);
  void **args = (void **)calloc(executable->outputs.region.args.count + 1, sizeof(void *));
  if (!args) return out_of_memory();
  for (int i = 0; i < executable->outputs.region.args.count; i++) args[i] = call->args[i].data;
  Status status = run_tape(
      (HostBackend *)frame->backend,
      &(TapeRun){executable->tape, call->bindings, args, MLX_BUILD_CPU, device_of(frame->backend),
                 &frame->backend->options, host_room(&frame->backend->options), .deliver = deliver,
                 .context = &(Destination){&executable->outputs, call}});
  free((void *)args);
  return status;
}

static Status finish(DeviceFrame *frame) {
  (void)frame;
  return OK;
}

static const BackendMethods methods = {
    .destroy = destroy,
    .arrange = arrange,
    .keeps = keeps,
    .compile = compile,
    .describe = describe,
    .weight_create = weight_create,
    .weight_write = weight_write,
    .weight_destroy = weight_destroy,
    .frame_create = frame_create,
    .frame_destroy = frame_destroy,
    .allocate = allocate,
    .deallocate = deallocate,
    .copy = copy,
    .run = run,
    .finish = finish,
};

Status host_backend_create(const Options *options, Logger logger, Backend **out_backend) {
  const char *posing = getenv(CAPABILITIES_VARIABLE);
  if (posing && *posing && strcasecmp(posing, "metal") != 0)
    return fail(STATUS_INVALID, CAPABILITIES_VARIABLE " is \"%s\", but can only be metal", posing);
  return host_backend_create_on(posing && *posing ? MLX_AS_METAL : MLX_CPU, options, logger,
                                out_backend);
}

Status host_backend_create_on(int device, const Options *options, Logger logger,
                              Backend **out_backend) {
  const MlxBridge *bridge;
  TRY(mlx_load(MLX_BUILD_CPU, &bridge));
  HostBackend *backend = malloc(sizeof *backend);
  if (!backend) return out_of_memory();
  *backend = (HostBackend){{&methods, *options, logger},
                           device,
                           device == MLX_CPU && options->enable_compile ? vector_code() : NULL};
  backend->base.updates_host_memory = backend->code;
  *out_backend = &backend->base;
  return OK;
}
