#include "cuda/backend.h"

#include <limits.h>
#include <stdlib.h>

#include "base/counters.h"
#include "base/explanation.h"
#include "cuda/decoding.h"
#include "cuda/folding.h"
#include "cuda/frame.h"
#include "cuda/pairs.h"
#include "cuda/pinned.h"
#include "ir/variables.h"

enum { TRANSFER_THREADS = 256 };

// Runs a statement with the GPU's context current.
#define WITH_GPU(backend, status, statement)                  \
  do {                                                        \
    if (((status) = gpu_enter((backend)->target.gpu))) break; \
    statement;                                                \
    gpu_leave();                                              \
  } while (0)

static CudaBackend *cuda(Backend *backend) { return (CudaBackend *)backend; }

static void destroy(Backend *backend) {
  module_release(cuda(backend)->transfer.module);
  gpu_trim_pool(cuda(backend)->target.gpu);
  free(backend);
}

static void arrange(const Backend *backend, Graph *g, Region *region) {
  if (backend->options.precision == PRECISION_FP16) halve_products(g, region);
  const Target *target = &((const CudaBackend *)backend)->target;
  fold_norms(g, target, region);
  if (backend->recode_weights) decode_pairs(g, target, region);
}

static bool keeps(const void *backend, Graph *g, Node *node) {
  return schedule_keeps(&((const CudaBackend *)backend)->target, g, node);
}

static void release_executable(Executable *executable) {
  FOR_EACH (module, executable->modules) module_release(*module);
}

typedef struct {
  const Target *target;
  Graph *g;
  const Region *region;
  Executable *executable;
} Compilation;

static void build_executable(void *context) {
  const Compilation *c = context;
  Modules *modules = &c->executable->modules;
  Region *region = arena_copy(c->g->arena, c->region, sizeof *region);
  region->results.items =
      arena_copy(c->g->arena, region->results.items, region->results.count * sizeof(Node *));
  if (schedule_uses_kernels(c->target, c->g, region)) {
    fuse_thin_linears(c->g, c->target, region);
    fuse_appends(c->g, c->target, region);
    adapt_to_kernels(c->g, region);
  }
  c->executable->schedule = schedule_create(c->g, c->target, region, INT_MAX, modules);
  c->executable->is_read = region_variables(c->g, region);
  arena_check(c->g->arena, modules_load(modules->items, modules->count));
}

static Executable *compile(Backend *backend, Graph *g, const Region *region) {
  static _Atomic(uint64_t) executables;
  Executable *executable = NEW(g->arena, Executable, 1);
  *executable = (Executable){++executables, .symbols = &g->symbols, .args = region->args.count,
                             .results = region->results.count};
  Status status = arena_try(g->arena, build_executable,
                            &(Compilation){&cuda(backend)->target, g, region, executable});
  if (status) release_executable(executable);
  arena_check(g->arena, status);
  return executable;
}

static void describe(const Executable *executable, Text *text) {
  schedule_print(executable->schedule, 0, text);
}

static void explain(const Executable *executable) {
  FOR_EACH (step, executable->schedule->steps) explain_kernel((*step)->name, (*step)->origin);
}

static Status weight_create(Backend *backend, size_t bytes, void **out_device) {
  Status status;
  WITH_GPU(cuda(backend), status, status = device_allocate(cuda(backend), bytes, out_device));
  return status;
}

static Status weight_write(Backend *backend, void *device, const void *host, size_t bytes) {
  Status status;
  WITH_GPU(cuda(backend), status,
           status = copy_and_wait(device, host, bytes, CU_STREAM_PER_THREAD));
  return status;
}

static void weight_destroy(Backend *backend, void *device, size_t bytes) {
  Status status;
  WITH_GPU(cuda(backend), status, device_free(device, bytes));
  status_free(status);
}

static Status frame_create(Backend *backend, DeviceFrame **out_frame) {
  Status status;
  WITH_GPU(cuda(backend), status, status = frame_open(cuda(backend), out_frame));
  return status;
}

static void frame_destroy(DeviceFrame *frame) {
  Status status;
  WITH_GPU(frame->backend, status, frame_close(frame));
  status_free(status);
}

static Status allocate(DeviceFrame *frame, size_t bytes, void **out_device) {
  TRY(device_reserve(frame->backend, bytes));
  CUdeviceptr address = 0;
  Status status;
  WITH_GPU(frame->backend, status,
           status = CU(cuMemAllocFromPoolAsync, &address, bytes, frame->backend->target.gpu->pool,
                       frame->stream));
  if (status) counters.device_bytes -= (int64_t)bytes;
  *out_device = device_pointer(address);
  return status;
}

static void deallocate(DeviceFrame *frame, void *device, size_t bytes) {
  Status status;
  WITH_GPU(frame->backend, status, driver.cuMemFreeAsync(device_address(device), frame->stream));
  status_free(status);
  counters.device_bytes -= (int64_t)bytes;
}

// Most drivers have staged pageable memory by the time that the call returns.
static Status let_go_of_host(const DeviceFrame *frame, Status status) {
  if (status || !frame->backend->target.gpu->reads_pageable) return status;
  WITH_GPU(frame->backend, status, status = CU(cuStreamSynchronize, frame->stream));
  return status;
}

static Status copy(DeviceFrame *frame, void *to_device, Memory from) {
  Status status;
  frame->busy = true;
  WITH_GPU(frame->backend, status,
           status = CU(cuMemcpyAsync, device_address(to_device), device_address(from.data),
                       from.bytes, frame->stream));
  return from.on_device ? status : let_go_of_host(frame, status);
}

static Status copy_rows(DeviceFrame *frame, RowCopy rows) {
  CUDA_MEMCPY2D description = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                               .srcHost = rows.from_host,
                               .srcPitch = rows.from_pitch,
                               .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                               .dstDevice = device_address(rows.to_device),
                               .dstPitch = rows.to_pitch,
                               .WidthInBytes = rows.bytes,
                               .Height = rows.count};
  Status status;
  frame->busy = true;
  WITH_GPU(frame->backend, status, status = CU(cuMemcpy2DAsync, &description, frame->stream));
  return let_go_of_host(frame, status);
}

static Status run(DeviceFrame *frame, const Executable *executable, const Call *call) {
  Status status;
  WITH_GPU(frame->backend, status, status = frame_run(frame, executable, call));
  return status;
}

static Status finish(DeviceFrame *frame) {
  Status status = OK;
  if (frame->busy) WITH_GPU(frame->backend, status, status = frame_wait(frame));
  return status;
}

static const BackendMethods methods = {
    .stages_host_memory = true,
    .destroy = destroy,
    .arrange = arrange,
    .keeps = keeps,
    .compile = compile,
    .describe = describe,
    .explain = explain,
    .release_executable = release_executable,
    .weight_create = weight_create,
    .weight_write = weight_write,
    .weight_destroy = weight_destroy,
    .frame_create = frame_create,
    .frame_destroy = frame_destroy,
    .allocate = allocate,
    .deallocate = deallocate,
    .copy = copy,
    .copy_rows = copy_rows,
    .run = run,
    .finish = finish,
};

Status cuda_backend_create(Gpu *gpu, const Options *options, Logger logger, Backend **out_backend) {
  TRY(gpu_open(gpu, (size_t)options->cache_limit_bytes / 4));
  CudaBackend *backend = malloc(sizeof *backend);
  if (!backend) return out_of_memory();
  *backend = (CudaBackend){{&methods, *options, logger},
                           {gpu, &backend->base.options},
                           {.name = "transfer", .threads = TRANSFER_THREADS}};
  if (gpu->architecture == 90 && options->precision == PRECISION_EXACT && options->enable_compile)
    backend->base.recode_weights = pair_weights;
  Status status =
      module_acquire(gpu, "transfer", "#include \"transfer.cu\"\n", 0, &backend->transfer.module);
  if (!status) status = modules_load(&backend->transfer.module, 1);
  if (status) destroy(&backend->base);
  if (!status) pinned_enable(gpu);
  *out_backend = status ? NULL : &backend->base;
  return status;
}
