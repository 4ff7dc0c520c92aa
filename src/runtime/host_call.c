#include "runtime/host_call.h"

#include <stdlib.h>
#include <string.h>

static Status create_output(Frame *frame, int slot_number, const HostTensor *form,
                            Tensor **out_tensor) {
  Slot *slot = frame_slot(frame, slot_number);
  slot_reset(&frame->device, slot, VALUE_TENSOR);
  TRY(slot_create_tensor(slot, form->dtype, form->rank, form->dims, out_tensor));
  for (int i = 0; i < form->rank; i++) (*out_tensor)->hints.dims[i] = UINT32_MAX;
  return OK;
}

// Takes over the data of `made`.
static Status adopt(Frame *frame, int slot_number, HostTensor *made) {
  Tensor *tensor;
  TRY(create_output(frame, slot_number, made, &tensor));
  tensor->memory.data = made->data;
  tensor->capacity = tensor->memory.bytes + 1;
  made->data = NULL;
  return OK;
}

static Status call_in_device_memory(Frame *frame, const HostCall *call, const HostTensor *inputs,
                                    HostTensor *outputs, int first_output) {
  TRY(call->measure(call->settings, inputs, outputs));
  for (int i = 0; i < call->outputs; i++) {
    Tensor *tensor;
    TRY(create_output(frame, first_output + i, &outputs[i], &tensor));
    TRY(tensor_allocate(&frame->device, tensor, true));
    outputs[i].data = tensor->memory.data;
  }
  TRY(frame->device.methods->finish(frame->device.frame));
  return call->function(call->settings, inputs, outputs);
}

Status run_host_call(Frame *frame, const HostCall *call, int end_slot) {
  HostTensor inputs[MAX_SAVED], outputs[MAX_SAVED] = {0};
  int first_output = end_slot - call->outputs;
  for (int i = 0; i < call->inputs; i++) {
    const Tensor *tensor = frame->slots[first_output - call->inputs + i].items[0];
    inputs[i] =
        (HostTensor){.dtype = tensor->dtype, .rank = tensor->rank, .data = tensor->memory.data};
    memcpy(inputs[i].dims, tensor->dims, sizeof tensor->dims);
  }
  if (call->measure) return call_in_device_memory(frame, call, inputs, outputs, first_output);
  Status status = call->function(call->settings, inputs, outputs);
  for (int i = 0; i < call->outputs; i++) {
    if (!status) status = adopt(frame, first_output + i, &outputs[i]);
    free(outputs[i].data);
  }
  return status;
}
