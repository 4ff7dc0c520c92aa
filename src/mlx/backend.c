#include "mlx/backend.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/counters.h"
#include "mlx/metal.h"
#include "mlx/native.h"
#include "mlx/tape.h"

#define CAPABILITIES_VARIABLE "ONNXRUNTIME_EP_MLX_TEST_CAPABILITIES"

typedef struct {
  Backend base;
  int device;
} MlxBackend;

static int device_of(const void *backend) { return ((const MlxBackend *)backend)->device; }

// Work is finished when each call returns, so a frame holds nothing of its own.
struct DeviceFrame {
  Backend *backend;
};

struct Executable {
  const Tape *tape;
  int args, results;
};

static void destroy(Backend *backend) { free(backend); }

static void arrange(const Backend *backend, Graph *g, Region *region) {
  native_arrange(g, region, device_of(backend), &backend->options);
}

static bool keeps(const void *backend, Graph *g, Node *node) {
  (void)g;
  return mlx_keeps(node, device_of(backend));
}

static Executable *compile(Backend *backend, Graph *g, const Region *region) {
  region = native_group(g, region, device_of(backend), &backend->options);
  Executable executable = {tape_create(g, region), region->args.count, region->results.count};
  return arena_copy(g->arena, &executable, sizeof executable);
}

static size_t room(const Backend *backend) {
  int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return (size_t)max64(
      min64(backend->options.memory_limit_bytes, installed) - counters.device_bytes, 0);
}

static Status weight_create(Backend *backend, size_t bytes, void **out_device) {
  if (bytes > room(backend))
    return fail(STATUS_NO_MEMORY, "%zu bytes are needed, and there is room for %zu", bytes,
                room(backend));
  TRY(shared_allocate(device_of(backend), &backend->options, bytes, out_device));
  counters.device_bytes += (int64_t)bytes;
  counters_note_peak();
  return OK;
}

static Status weight_write(Backend *backend, void *device, const void *host, size_t bytes) {
  (void)backend;
  memcpy(device, host, bytes);
  return OK;
}

static void weight_destroy(Backend *backend, void *device, size_t bytes) {
  shared_free(device_of(backend), device);
  counters.device_bytes -= (int64_t)bytes;
}

static Status frame_create(Backend *backend, DeviceFrame **out_frame) {
  if (!(*out_frame = malloc(sizeof **out_frame))) return out_of_memory();
  (*out_frame)->backend = backend;
  return OK;
}

static void frame_destroy(DeviceFrame *frame) { free(frame); }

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
  const Memory *results;
  int count;
} Destination;

static Status deliver(void *context, void *const *results) {
  const Destination *destination = context;
  for (int i = 0; i < destination->count; i++)
    memcpy(destination->results[i].data, results[i], destination->results[i].bytes);
  return OK;
}

static Status run(DeviceFrame *frame, const Executable *executable, const Call *call) {
  void **args = (void **)calloc(executable->args + 1, sizeof(void *));
  if (!args) return out_of_memory();
  for (int i = 0; i < executable->args; i++) args[i] = call->args[i].data;
  Status status = tape_run(
      &(TapeRun){executable->tape, call->bindings, args, MLX_BUILD_CPU, device_of(frame->backend),
                 &frame->backend->options, room(frame->backend), .deliver = deliver,
                 .context = &(Destination){call->results, executable->results}});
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

Status mlx_backend_create(const Options *options, Logger logger, Backend **out_backend) {
  const char *posing = getenv(CAPABILITIES_VARIABLE);
  if (posing && *posing && strcasecmp(posing, "metal") != 0)
    return fail(STATUS_INVALID, CAPABILITIES_VARIABLE " is \"%s\", but can only be metal", posing);
  return mlx_backend_create_on(posing && *posing ? MLX_AS_METAL : MLX_CPU, options, logger,
                               out_backend);
}

Status mlx_backend_create_on(int device, const Options *options, Logger logger,
                             Backend **out_backend) {
  const MlxBridge *bridge;
  TRY(annotate(mlx_load(MLX_BUILD_CPU, &bridge), "MLX's CPU build does not load"));
  MlxBackend *backend = malloc(sizeof *backend);
  if (!backend) return out_of_memory();
  *backend = (MlxBackend){{&methods, *options, logger}, device};
  *out_backend = &backend->base;
  return OK;
}
