// The values of one run, between its segments. They belong to the thread of that run.
#pragma once

#include "onnx/lowering.h"
#include "runtime/backend.h"

// What the producer of a tensor knew of it. Hints choose what the next segment's plan treats as
// constant, and which of its sizes as one; the plan checks all that, so they may be wrong.
typedef struct Hints {
  uint32_t dims[MAX_RANK];     // 0 for a constant size; sizes with one tag were one expression
  bool symbolic;               // it was computed on the host, as sizes are
  uint64_t constant_elements;  // of a symbolic one, a bit set
} Hints;

typedef struct Tensor {
  int references;
  DType dtype;  // a storage type only for a packed input of the model
  int rank;
  int64_t dims[MAX_RANK];
  Hints hints;
  Memory memory;
  size_t capacity;  // of memory that it owns; 0 for borrowed memory
} Tensor;

typedef struct Slot {
  ValueKind kind;
  int count;
  Tensor **items;
  Tensor *single;  // `items` points here when there is one
} Slot;

// Released tensors, kept for the next run: a decoder has hundreds.
typedef struct SpareTensors {
  Tensor *items[512];
  int count;
} SpareTensors;

// Where a run's tensors get their memory.
typedef struct Device {
  const BackendMethods *methods;
  DeviceFrame *frame;
  SpareTensors *spare;
} Device;

static inline bool is_aligned(Memory memory) {
  return !memory.on_device || !memory.bytes || (uintptr_t)memory.data % 16 == 0;
}

// With one reference, and no memory yet. With `spare`, the caller must set its hints.
MUST_USE Status tensor_create(SpareTensors *spare, DType dtype, int rank, const int64_t *dims,
                              Tensor **out_tensor);
MUST_USE Status tensor_allocate(const Device *device, Tensor *tensor, bool on_device);
void tensor_release(const Device *device, Tensor *tensor);  // accepts NULL

void slot_reset(const Device *device, Slot *slot, ValueKind kind);  // with no tensors
void slot_clear(const Device *device, Slot *slot);
// Adds a reference to `tensor` at the end of the slot.
MUST_USE Status slot_push(Slot *slot, Tensor *tensor);
// The same with a new tensor, which has no memory yet.
MUST_USE Status slot_create_tensor(Slot *slot, DType dtype, int rank, const int64_t *dims,
                                   Tensor **out_tensor);
void slot_move(const Device *device, Slot *to, Slot *from);  // leaves `from` empty
// Appends `row` to the tensor in the slot, along a new leading axis.
MUST_USE Status slot_append(const Device *device, Slot *slot, const Tensor *row);
