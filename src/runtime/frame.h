// What one run at a time needs. A run leases a frame from its program's bounded pool.
#pragma once

#include "runtime/extents.h"
#include "runtime/mirrors.h"
#include "runtime/plan.h"
#include "runtime/program.h"

typedef struct Frame {
  const Backend *backend;
  Mirrors *mirrors;  // the program's
  Device device;
  SpareTensors spare;
  Bindings bindings;
  Slot *slots;
  Slot *fresh;  // the outputs of a plan, while they are put together
  int *filled;  // the slots that this run has set, each once
  bool *is_filled;
  int filled_count;
  // Room for one segment.
  Memory *memories;
  Tensor **results;
  int capacity;
  Extents arguments;
  struct Frame *next;  // in the pool
} Frame;

MUST_USE Status frame_create(Backend *backend, Mirrors *mirrors, int slot_count, Frame **out_frame);
void frame_destroy(Frame *frame);

Slot *frame_slot(Frame *frame, int slot);  // for writing
void frame_clear(Frame *frame);            // ends a run

// One of the tensors of a plan for which the frame's bindings are set.
Tensor *frame_input(Frame *frame, const Plan *plan, int index);

// Runs a plan for which the frame's bindings are set, and updates the slots.
MUST_USE Status frame_run_plan(Frame *frame, const Plan *plan, const Code *code,
                               const ProgramIo *io);
