// One partition of a model, ready to run on a back end. Any number of threads may run it at once.
#pragma once

#include "onnx/lowering.h"
#include "runtime/backend.h"

typedef struct Program Program;

// Takes one tensor of an input. With `on_device`, its data is in the back end's memory.
typedef Status AddTensor(void *sink, const HostTensor *tensor, bool on_device);

// The caller's side of one run. Inputs and outputs are numbered as in the model's graph, and may
// share their memory.
typedef struct ProgramIo {
  void *context;
  // Hands each tensor of an input to `add`, and gives the input's kind. The data lasts for the run.
  Status (*input)(void *context, int index, AddTensor *add, void *sink, ValueKind *out_kind);
  // Sets where the output goes; its size is known.
  Status (*output)(void *context, int index, const int64_t *dims, int rank, Memory *out_memory);
} ProgramIo;

// Takes over `arena`, which holds `model`, also on failure. Copies the constants.
MUST_USE Status program_create(Arena *arena, const OnnxModel *model, Backend *backend,
                               Program **out_program);
void program_destroy(Program *program);

MUST_USE Status program_run(Program *program, const ProgramIo *io);
