#include "runtime/program.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/counters.h"
#include "runtime/frame.h"
#include "runtime/plan_cache.h"

// More runs than this wait their turn, which bounds the memory of a session.
enum { MAX_FRAMES = 8 };

struct Program {
  Arena arena;
  const OnnxModel *model;
  PlanCache cache;
  Mirrors mirrors;
  Hints *input_hints;
  uint64_t entropy;
  _Atomic(uint64_t) draws;

  pthread_mutex_t pool_lock;
  pthread_cond_t frame_returned;
  Frame *idle;
  int frame_count;
};

// Sizes that the model declares are constants; those that share a name are expected to be equal.
static Hints declared_hints(const OnnxValue *input) {
  Hints hints = {0};
  const OnnxType *type = &input->type;
  for (int i = 0; i < MAX_RANK; i++) {
    if (i < type->rank && type->dims[i] >= 0) continue;
    const char *name = i < type->rank ? type->dim_names[i] : "";
    hints.dims[i] =
        (uint32_t)(*name ? hash_bytes(0, name, strlen(name)) : hash_word(input->id + 1, i)) |
        1U << 31;
  }
  return hints;
}

static void build(void *context) {
  Program *program = context;
  PlanContext *shared = &program->cache.context;
  const OnnxValues *inputs = &program->model->graph.inputs;
  code_init(&shared->code, &program->arena, program->model);
  weights_init(&shared->weights, &program->arena, program->model, shared->backend);
  program->input_hints = NEW(&program->arena, Hints, inputs->count);
  for (int i = 0; i < inputs->count; i++)
    program->input_hints[i] = declared_hints(inputs->items[i]);
  if (getentropy(&program->entropy, sizeof program->entropy))
    arena_raise(&program->arena, fail(STATUS_PLATFORM, "the system gives no entropy"));
  arena_check(&program->arena, plan_cache_init(&program->cache));
}

Status program_create(Arena *arena, const OnnxModel *model, Backend *backend,
                      Program **out_program) {
  Program *program = *out_program = malloc(sizeof *program);
  if (!program) {
    arena_deinit(arena);
    return out_of_memory();
  }
  *program = (Program){.arena = *arena,
                       .model = model,
                       .cache.context.backend = backend,
                       .mirrors = {backend, PTHREAD_MUTEX_INITIALIZER},
                       .pool_lock = PTHREAD_MUTEX_INITIALIZER,
                       .frame_returned = PTHREAD_COND_INITIALIZER};
  *arena = (Arena){0};
  Status status = arena_try(&program->arena, build, program);
  if (status) program_destroy(program);
  if (status) *out_program = NULL;
  return status;
}

void program_destroy(Program *program) {
  if (!program) return;
  for (Frame *frame = program->idle, *next; frame; frame = next) {
    next = frame->next;
    frame_destroy(frame);
  }
  mirrors_drop_idle(&program->mirrors);
  plan_cache_deinit(&program->cache);
  weights_deinit(&program->cache.context.weights, program->cache.context.backend);
  arena_deinit(&program->arena);
  free(program);
}

static Status lease_frame(Program *program, Frame **out_frame) {
  const PlanContext *shared = &program->cache.context;
  Status status = OK;
  pthread_mutex_lock(&program->pool_lock);
  while (!program->idle && program->frame_count == MAX_FRAMES)
    pthread_cond_wait(&program->frame_returned, &program->pool_lock);
  *out_frame = program->idle;
  if (program->idle) {
    program->idle = program->idle->next;
  } else if (!(status = frame_create(shared->backend, &program->mirrors, shared->code.lives.count,
                                     out_frame))) {
    program->frame_count++;
  }
  pthread_mutex_unlock(&program->pool_lock);
  return status;
}

static void return_frame(Program *program, Frame *frame) {
  pthread_mutex_lock(&program->pool_lock);
  frame->next = program->idle;
  program->idle = frame;
  pthread_cond_signal(&program->frame_returned);
  pthread_mutex_unlock(&program->pool_lock);
}

typedef struct {
  Slot *slot;
  const Hints *hints;
  const Device *device;
} InputSink;

static Status add_input_tensor(void *context, const HostTensor *given, bool on_device) {
  const InputSink *sink = context;
  Tensor *tensor;
  DType dtype = dtype_bits(given->dtype) < 8 ? given->dtype : dtype_carrier(given->dtype);
  TRY(tensor_create(sink->device->spare, dtype, given->rank, given->dims, &tensor));
  Status status = slot_push(sink->slot, tensor);
  tensor_release(sink->device, tensor);
  TRY(status);
  tensor->hints = *sink->hints;
  Memory memory = {given->data, tensor->memory.bytes, on_device};
  if (is_aligned(memory)) {
    tensor->memory = memory;
    return OK;
  }
  TRY(tensor_allocate(sink->device, tensor, true));
  return sink->device->methods->copy(sink->device->frame, tensor->memory.data, memory);
}

static Status set_inputs(Program *program, Frame *frame, const ProgramIo *io, uint64_t *token) {
  const OnnxValues *inputs = &program->model->graph.inputs;
  for (int i = 0; i < inputs->count; i++) {
    Slot *slot = frame_slot(frame, inputs->items[i]->id);
    Status status =
        io->input(io->context, i, add_input_tensor,
                  &(InputSink){slot, &program->input_hints[i], &frame->device}, &slot->kind);
    if (status) return annotate(status, "input '%s'", inputs->items[i]->name);
  }
  Slot *slot = frame_slot(frame, program->cache.context.code.token_slot);
  slot->kind = VALUE_TENSOR;
  return add_input_tensor(&(InputSink){slot, &(Hints){.symbolic = false}, &frame->device},
                          &(HostTensor){U64, 1, {2}, token}, false);
}

static Status run_segments(Program *program, Frame *frame, const ProgramIo *io) {
  uint64_t token[] = {0, program->entropy};
  TRY(set_inputs(program, frame, io, token));
  Point point = {0};
  for (bool returned = false; !returned;) {
    Plan *plan;
    TRY(plan_cache_acquire(&program->cache, point, frame->slots, &frame->device, &frame->bindings,
                           &plan));
    if (plan->uses_token) token[0] = program->draws++;
    Status status = frame_run_plan(frame, plan, &program->cache.context.code, io);
    point = plan->next;
    returned = plan->returns;
    plan_cache_release(&program->cache, plan);
    if (status) return status;
  }
  return OK;
}

Status program_run(Program *program, const ProgramIo *io) {
  Frame *frame;
  Timeline *timeline = program->cache.context.backend->timeline;
  int64_t start = span_begin(timeline);
  TRY(lease_frame(program, &frame));
  Status status = run_segments(program, frame, io);
  // A check that failed on the device came first, and may be what led to any later error.
  Status checked = frame->device.methods->finish(frame->device.frame);
  if (status && status->code == STATUS_NO_MEMORY) mirrors_drop_idle(&program->mirrors);
  frame_clear(frame);
  return_frame(program, frame);
  span_end(timeline, "mlx.subgraph", start);
  if (start) timeline_count(timeline, "mlx.gpu_mem_bytes", counters.device_bytes);
  if (checked) status_free(status);
  return checked ? checked : status;
}
