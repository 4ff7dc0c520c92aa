#include "runtime/slots.h"

#include <stdlib.h>
#include <string.h>

Status tensor_create(SpareTensors *spare, DType dtype, int rank, const int64_t *dims,
                     Tensor **out_tensor) {
  Tensor *tensor = *out_tensor =
      spare && spare->count ? spare->items[--spare->count] : calloc(1, sizeof *tensor);
  if (!tensor) return out_of_memory();
  tensor->references = 1;
  tensor->dtype = dtype;
  tensor->rank = rank;
  tensor->capacity = 0;
  int64_t count = 1;
  for (int i = 0; i < rank; i++) count *= tensor->dims[i] = dims[i];
  tensor->memory = (Memory){.bytes = dtype_bytes(dtype, count)};
  return OK;
}

Status tensor_allocate(const Device *device, Tensor *tensor, bool on_device) {
  Memory *memory = &tensor->memory;
  memory->on_device = on_device;
  if (!memory->bytes) return OK;
  if (on_device) TRY(device->methods->allocate(device->frame, memory->bytes, &memory->data));
  if (!on_device && !(memory->data = malloc(memory->bytes))) return out_of_memory();
  tensor->capacity = memory->bytes;
  return OK;
}

void tensor_release(const Device *device, Tensor *tensor) {
  if (!tensor || --tensor->references) return;
  if (tensor->capacity && tensor->memory.on_device) {
    device->methods->deallocate(device->frame, tensor->memory.data, tensor->capacity);
  } else if (tensor->capacity) {
    free(tensor->memory.data);
  }
  if (device->spare->count == COUNT_OF(device->spare->items)) {
    free(tensor);
  } else {
    device->spare->items[device->spare->count++] = tensor;
  }
}

void slot_clear(const Device *device, Slot *slot) {
  for (int i = 0; i < slot->count; i++) tensor_release(device, slot->items[i]);
  if (slot->count > 1) free((void *)slot->items);
  *slot = (Slot){0};
}

void slot_reset(const Device *device, Slot *slot, ValueKind kind) {
  slot_clear(device, slot);
  slot->kind = kind;
}

Status slot_push(Slot *slot, Tensor *tensor) {
  if (!slot->count) slot->items = &slot->single;
  if (slot->count && !(slot->count & (slot->count - 1))) {  // full at each power of two
    Tensor **items = (Tensor **)calloc(2 * (size_t)slot->count, sizeof(Tensor *));
    if (!items) return out_of_memory();
    memcpy((void *)items, (void *)slot->items, slot->count * sizeof(Tensor *));
    if (slot->count > 1) free((void *)slot->items);
    slot->items = items;
  }
  (slot->items[slot->count++] = tensor)->references++;
  return OK;
}

Status slot_create_tensor(Slot *slot, DType dtype, int rank, const int64_t *dims,
                          Tensor **out_tensor) {
  TRY(tensor_create(NULL, dtype, rank, dims, out_tensor));
  Status status = slot_push(slot, *out_tensor);
  if (status) {
    free(*out_tensor);
    return status;
  }
  (*out_tensor)->references--;
  return OK;
}

void slot_move(const Device *device, Slot *to, Slot *from) {
  slot_clear(device, to);
  *to = *from;
  if (to->count == 1) to->items = &to->single;
  *from = (Slot){0};
}

static Status start_stack(const Device *device, Slot *slot, const Tensor *row) {
  int64_t dims[MAX_RANK] = {0};
  memcpy(dims + 1, row->dims, row->rank * sizeof *dims);
  slot_reset(device, slot, VALUE_TENSOR);
  Tensor *stack;
  TRY(slot_create_tensor(slot, row->dtype, row->rank + 1, dims, &stack));
  stack->memory.on_device = true;
  stack->hints.dims[0] = 1;
  memcpy(stack->hints.dims + 1, row->hints.dims, row->rank * sizeof *row->hints.dims);
  return OK;
}

static Status grow_stack(const Device *device, Tensor *stack, size_t capacity) {
  Memory old = stack->memory;
  size_t old_capacity = stack->capacity;
  void *data;
  TRY(device->methods->allocate(device->frame, capacity, &data));
  stack->memory.data = data;
  stack->capacity = capacity;
  if (!old_capacity) return OK;
  Status status = device->methods->copy(device->frame, data, old);
  device->methods->deallocate(device->frame, old.data, old_capacity);
  return status;
}

Status slot_append(const Device *device, Slot *slot, const Tensor *row) {
  if (!slot->count) TRY(start_stack(device, slot, row));
  Tensor *stack = slot->items[0];
  if (stack->rank != row->rank + 1 ||
      memcmp(stack->dims + 1, row->dims, row->rank * sizeof *row->dims) != 0)
    return fail(STATUS_INVALID, "a scan output changes its shape between trips");
  size_t bytes = stack->memory.bytes + row->memory.bytes;
  if (bytes > stack->capacity) TRY(grow_stack(device, stack, 2 * bytes));
  if (row->memory.bytes)
    TRY(device->methods->copy(device->frame, (char *)stack->memory.data + stack->memory.bytes,
                              row->memory));
  stack->memory.bytes = bytes;
  stack->dims[0]++;
  return OK;
}
