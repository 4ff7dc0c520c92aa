#include "runtime/frame.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/cache_run.h"
#include "runtime/host_call.h"

Status frame_create(Backend *backend, Mirrors *mirrors, int slot_count, Frame **out_frame) {
  Frame *frame = calloc(1, sizeof *frame);
  if (!frame) return out_of_memory();
  frame->backend = backend;
  frame->mirrors = mirrors;
  frame->device.methods = backend->methods;
  frame->device.spare = &frame->spare;
  frame->slots = calloc(slot_count, sizeof *frame->slots);
  frame->fresh = calloc(slot_count, sizeof *frame->fresh);
  frame->filled = calloc(slot_count, sizeof *frame->filled);
  frame->is_filled = calloc(slot_count, sizeof *frame->is_filled);
  Status status = frame->slots && frame->fresh && frame->filled && frame->is_filled
                      ? backend->methods->frame_create(backend, &frame->device.frame)
                      : out_of_memory();
  if (status) frame_destroy(frame);
  *out_frame = status ? NULL : frame;
  return status;
}

void frame_destroy(Frame *frame) {
  if (frame->device.frame) frame->device.methods->frame_destroy(frame->device.frame);
  while (frame->spare.count) free(frame->spare.items[--frame->spare.count]);
  bindings_deinit(&frame->bindings);
  extents_deinit(&frame->arguments);
  free(frame->slots);
  free(frame->fresh);
  free(frame->filled);
  free(frame->is_filled);
  free(frame->memories);
  free((void *)frame->results);
  free(frame);
}

Slot *frame_slot(Frame *frame, int slot) {
  if (!frame->is_filled[slot]) frame->filled[frame->filled_count++] = slot;
  frame->is_filled[slot] = true;
  return &frame->slots[slot];
}

void frame_clear(Frame *frame) {
  while (frame->filled_count) {
    int slot = frame->filled[--frame->filled_count];
    slot_clear(&frame->device, &frame->slots[slot]);
    frame->is_filled[slot] = false;
  }
}

static Status reserve(Frame *frame, int count) {
  if (count < frame->capacity) return OK;
  free(frame->memories);
  free((void *)frame->results);
  frame->memories = calloc(count + 1, sizeof *frame->memories);
  frame->results = (Tensor **)calloc(count + 1, sizeof(Tensor *));
  frame->capacity = frame->memories && frame->results ? count + 1 : 0;
  return frame->capacity ? OK : out_of_memory();
}

Tensor *frame_input(Frame *frame, const Plan *plan, int index) {
  const PlanTensor *input = &plan->tensors.items[index];
  return frame->slots[input->slot].items[sym_eval(input->item, &frame->bindings)];
}

static Status create_result(Frame *frame, const Plan *plan, const PlanResult *result,
                            const ProgramIo *io, Tensor **out_tensor) {
  if (result->source == FROM_INPUT) {
    (*out_tensor = frame_input(frame, plan, result->index))->references++;
    return OK;
  }
  if (result->window) return tensor_create(&frame->spare, result->dtype, 0, NULL, out_tensor);
  int64_t dims[MAX_RANK];
  shape_eval(&result->shape, &frame->bindings, dims);
  TRY(tensor_create(&frame->spare, result->dtype, result->shape.rank, dims, out_tensor));
  Tensor *tensor = *out_tensor;
  tensor->hints = result->hints;
  if (result->output >= 0)
    return io->output(io->context, result->output, dims, tensor->rank, &tensor->memory);
  return tensor_allocate(&frame->device, tensor, result->source == FROM_DEVICE && !result->to_host);
}

// Whether the back end cannot write a caller's output where it is.
static bool needs_detour(const Frame *frame, const Plan *plan, const PlanResult *result,
                         Memory memory) {
  if ((result->output < 0 && !result->window) ||
      (!memory.on_device && frame->device.methods->stages_host_memory))
    return false;
  if (result->window) return plan->overwritten[result->index] < 0;
  return !is_aligned(memory) ||
         extents_overlap(&frame->arguments, memory, plan->overwritten[result->index]);
}

static Status write_host_result(Frame *frame, const Node *node, Memory memory) {
  if (!memory.bytes) return OK;
  void *elements = memory.on_device ? malloc(memory.bytes) : memory.data;
  if (!elements) return out_of_memory();
  for (int64_t i = 0; i < shape_count_now(&node->shape); i++)
    scalar_store(elements, node->dtype, i, sym_eval(node->elements[i], &frame->bindings));
  if (!memory.on_device) return OK;
  Status status = frame->device.methods->copy(frame->device.frame, memory.data,
                                              (Memory){elements, memory.bytes, false});
  free(elements);
  return status;
}

static Status run_executable(Frame *frame, const Plan *plan, Memory *results,
                             int64_t *out_device_time) {
  const Device *device = &frame->device;
  TRY(extents_set(&frame->arguments, frame->memories, plan->arg_tensors.count,
                  !device->methods->stages_host_memory));
  for (int i = 0; i < plan->results.count; i++) {
    const PlanResult *result = &plan->results.items[i];
    Memory memory = frame->results[i]->memory;
    if (result->source != FROM_DEVICE) continue;
    if (needs_detour(frame, plan, result, memory)) {
      memory.on_device = true;
      TRY(device->methods->allocate(device->frame, memory.bytes, &memory.data));
    }
    results[result->index] = memory;
  }
  return device->methods->run(device->frame, plan->executable,
                              &(Call){&frame->bindings, frame->memories, results, out_device_time});
}

// Only now, as a caller's output may be one of the inputs. `status` is that of the run.
static Status deliver_result(Frame *frame, const PlanResult *result, Memory place,
                             const Memory *results, Status status) {
  const Device *device = &frame->device;
  if (result->source == FROM_HOST && !status) return write_host_result(frame, result->node, place);
  Memory computed = result->source == FROM_DEVICE ? results[result->index] : place;
  if (!computed.data || computed.data == place.data) return status;
  if (!status) status = device->methods->copy(device->frame, place.data, computed);
  device->methods->deallocate(device->frame, computed.data, computed.bytes);
  return status;
}

// Cut short if need be.
static void append(char *text, size_t size, const char *format, int64_t number) {
  size_t length = strlen(text);
  snprintf(text + length, size - length, format, number);
}

static void note_segment(const Frame *frame, const Plan *plan, int64_t start, int64_t device_time) {
  const OnnxNode *node = plan->timed_node;
  if (plan->executable && !traces_each_node(frame->backend))
    span_end(frame->backend->timeline, "mlx.eval", start);
  if (!node) return;
  char shapes[256] = "";
  for (int i = 0; i < plan->results.count; i++) {
    const Tensor *result = frame->results[i];
    append(shapes, sizeof shapes, i ? " [" : "[", 0);
    for (int axis = 0; axis < result->rank; axis++)
      append(shapes, sizeof shapes, axis ? ", %" PRId64 : "%" PRId64, result->dims[axis]);
    append(shapes, sizeof shapes, "]", 0);
  }
  const char *dtype = plan->results.count ? dtype_name(frame->results[0]->dtype) : "";
  timeline_add(frame->backend->timeline,
               (Event){EVENT_SPAN,
                       "gpu.op",
                       node->op,
                       start,
                       device_time < 0 ? timeline_now() - start : device_time,
                       {{"node", node->name}, {"shapes", shapes}, {"dtype", dtype}}});
}

static Status fill_results(Frame *frame, const Plan *plan, const Memory *supplied) {
  Memory *args = frame->memories, *results = args + plan->arg_tensors.count;
  for (int i = 0; i < plan->arg_tensors.count; i++) {
    int index = plan->arg_tensors.items[i], past_tensors = index - plan->tensors.count;
    args[i] = past_tensors < 0 ? frame_input(frame, plan, index)->memory : supplied[past_tensors];
  }
  for (int i = 0; i < plan->results.count; i++) {
    const int *window = plan->results.items[i].window;
    if (window) frame->results[i]->memory = supplied[*window];
    results[i] = (Memory){0};
  }
  int64_t start = span_begin(frame->backend->timeline), device_time = -1;
  Status status =
      plan->executable ? run_executable(frame, plan, results, start ? &device_time : NULL) : OK;
  if (start && !status) note_segment(frame, plan, start, device_time);
  for (int i = 0; i < plan->results.count; i++)
    status =
        deliver_result(frame, &plan->results.items[i], frame->results[i]->memory, results, status);
  return status;
}

static Status compute_results(Frame *frame, const Plan *plan, const ProgramIo *io) {
  for (int i = 0; i < plan->results.count; i++)
    TRY(create_result(frame, plan, &plan->results.items[i], io, &frame->results[i]));
  CacheRun caches;
  Status status = caches_open(&caches, frame, plan);
  return caches_close(&caches, status ? status : fill_results(frame, plan, caches.supplied));
}

static bool grows_in_place(const PlanSlot *output) {
  return output->stack || (output->held && output->held->slot == output->slot);
}

// Sets what the other outputs start from, before any slot changes.
static Status copy_held_sequences(Frame *frame, const Plan *plan) {
  for (int n = 0; n < plan->outputs.count; n++) {
    const PlanSlot *output = &plan->outputs.items[n];
    frame->fresh[n].kind = output->kind;
    if (!output->held || grows_in_place(output)) continue;
    const Slot *source = &frame->slots[output->held->slot];
    for (int i = 0; i < source->count; i++) TRY(slot_push(&frame->fresh[n], source->items[i]));
  }
  return OK;
}

static Status update_slots(Frame *frame, const Plan *plan) {
  TRY(copy_held_sequences(frame, plan));
  FOR_EACH (slot, plan->finished) slot_clear(&frame->device, &frame->slots[*slot]);
  for (int n = 0; n < plan->outputs.count; n++) {
    const PlanSlot *output = &plan->outputs.items[n];
    Slot *slot = frame_slot(frame, output->slot);
    if (!grows_in_place(output)) slot_move(&frame->device, slot, &frame->fresh[n]);
    for (int i = 0; i < output->count; i++) {
      Tensor *result = frame->results[output->results[i]];
      TRY(output->stack ? annotate(slot_append(&frame->device, slot, result), "%s", output->stack)
                        : slot_push(slot, result));
    }
  }
  return OK;
}

Status frame_run_plan(Frame *frame, const Plan *plan, const Code *code, const ProgramIo *io) {
  TRY(reserve(frame, plan->arg_tensors.count + plan->results.count));
  Status status = compute_results(frame, plan, io);
  if (!status) status = update_slots(frame, plan);
  for (int i = 0; status && i < plan->outputs.count; i++)
    slot_clear(&frame->device, &frame->fresh[i]);
  for (int i = 0; i < plan->results.count; i++) {
    tensor_release(&frame->device, frame->results[i]);
    frame->results[i] = NULL;
  }
  if (status || !plan->host_call.function) return status;
  return annotate(run_host_call(frame, &plan->host_call, code->saved_slot + plan->next.saved), "%s",
                  plan->host_call_label);
}
