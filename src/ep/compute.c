#include "ep/compute.h"

#include <stdlib.h>
#include <string.h>

#include "base/explanation.h"
#include "base/stop.h"
#include "base/workers.h"
#include "ep/device_tensors.h"
#include "ep/import.h"
#include "runtime/program.h"

typedef struct {
  OrtNodeComputeInfo base;
  Runs *runs;
  Program *program;
} Partition;

// One call of Compute.
typedef struct {
  OrtKernelContext *context;
  // ONNX Runtime hands out the elements of a sequence as copies, which must last for the run.
  OrtValue **copies;
  size_t copy_count;
  bool has_waited;  // for other users of device tensors
} Invocation;

static Status read_tensor(Invocation *call, const OrtValue *value, AddTensor *add, void *sink) {
  ONNXTensorElementDataType element;
  const int64_t *dims;
  size_t rank;
  TRY(ORT(GetTensorElementTypeAndShapeDataReference, value, &element, &dims, &rank));
  if (rank > MAX_MODEL_RANK)
    return fail(STATUS_UNSUPPORTED, "it has %zu axes, past the limit of %d", rank, MAX_MODEL_RANK);
  HostTensor tensor = {.dtype = dtype_from_ort(element), .rank = (int)rank};
  for (size_t i = 0; i < rank; i++) tensor.dims[i] = dims[i];
  TRY(ORT(GetTensorData, value, (const void **)&tensor.data));
  if (!call->has_waited) TRY(await_device_tensor(value, &call->has_waited));
  return add(sink, &tensor, is_on_device(value, tensor.data));
}

static Status read_sequence(Invocation *call, const OrtValue *value, AddTensor *add, void *sink) {
  size_t count;
  OrtAllocator *allocator;
  TRY(ORT(GetValueCount, value, &count));
  TRY(ORT(GetAllocatorWithDefaultOptions, &allocator));
  OrtValue **copies = (OrtValue **)realloc((void *)call->copies,
                                           (call->copy_count + count + 1) * sizeof(OrtValue *));
  if (!copies) return out_of_memory();
  call->copies = copies;
  for (size_t i = 0; i < count; i++) {
    TRY(ORT(GetValue, value, (int)i, allocator, &copies[call->copy_count]));
    TRY(read_tensor(call, copies[call->copy_count++], add, sink));
  }
  return OK;
}

static Status read_input(void *context, int index, AddTensor *add, void *sink,
                         ValueKind *out_kind) {
  Invocation *call = context;
  const OrtValue *value;
  int is_present = 0, is_tensor = 0;
  TRY(ORT(KernelContext_GetInput, call->context, index, &value));
  if (value) TRY(ORT(HasValue, value, &is_present));
  if (is_present) TRY(ORT(IsTensor, value, &is_tensor));
  *out_kind = is_tensor ? VALUE_TENSOR : is_present ? VALUE_SEQUENCE : VALUE_NONE;
  return is_tensor    ? read_tensor(call, value, add, sink)
         : is_present ? read_sequence(call, value, add, sink)
                      : OK;
}

static Status make_output(void *context, int index, const int64_t *dims, int rank,
                          Memory *out_memory) {
  Invocation *call = context;
  OrtValue *value;
  expect_output(true);
  Status status = ORT(KernelContext_GetOutput, call->context, index, dims, rank, &value);
  expect_output(false);
  TRY(status);
  TRY(ORT(GetTensorMutableData, value, &out_memory->data));
  out_memory->on_device = is_on_device(value, out_memory->data);
  return call->has_waited ? OK : await_device_tensor(value, &call->has_waited);
}

// It fails only without a task to run.
static void run_in_pool(void *context, Task *task, size_t count, void *task_context) {
  status_free(ORT(KernelContext_ParallelFor, context, task, count, 0, task_context));
}

static OrtStatus *compute(OrtNodeComputeInfo *info, void *state, OrtKernelContext *context) {
  (void)state;
  Invocation call = {.context = context};
  Workers workers = {run_in_pool, context};
  workers_lend(&workers);
  stop_flag = runs_stop_flag(((Partition *)info)->runs, context);
  Status status =
      program_run(((Partition *)info)->program, &(ProgramIo){&call, read_input, make_output});
  stop_flag = NULL;
  workers_lend(NULL);
  while (call.copy_count) ort->ReleaseValue(call.copies[--call.copy_count]);
  free((void *)call.copies);
  return to_ort(status);
}

static OrtStatus *create_state(OrtNodeComputeInfo *info, OrtNodeComputeContext *context,
                               void **out_state) {
  (void)context;
  *out_state = info;
  return NULL;
}

static void release_state(OrtNodeComputeInfo *info, void *state) { (void)info, (void)state; }

typedef struct {
  Arena arena;
  const OrtGraph *graph;
  const OrtNode *fused;
  OnnxModel *model;
} Import;

static void import(void *context) {
  Import *job = context;
  job->model = import_model(&job->arena, job->graph, job->fused, NULL);
  explain_partition(job->model->graph.nodes.count);
}

Status compute_create(const OrtGraph *graph, const OrtNode *fused, Backend *backend, Runs *runs,
                      OrtNodeComputeInfo **out_info) {
  Partition *partition = malloc(sizeof *partition);
  if (!partition) return out_of_memory();
  *partition = (Partition){{ORT_API_VERSION, create_state, compute, release_state}, runs};
  Import job = {.graph = graph, .fused = fused};
  Status status = arena_try(&job.arena, import, &job);
  if (!status) status = program_create(&job.arena, job.model, backend, &partition->program);
  arena_deinit(&job.arena);
  if (status) free(partition);
  *out_info = status ? NULL : &partition->base;
  return status;
}

void compute_destroy(OrtNodeComputeInfo *info) {
  if (info) program_destroy(((Partition *)info)->program);
  free(info);
}
