// The CUDA back end's objects, shared by its files. Functions here need the GPU's context.
#pragma once

#include "cuda/launch.h"
#include "runtime/backend.h"

typedef struct CudaBackend {
  Backend base;
  Target target;
  Variant transfer;
  _Atomic(int64_t) evaluations;  // counted only for gpu_capture
} CudaBackend;

struct Executable {
  uint64_t id;  // never used twice
  const Schedule *schedule;
  const Symbols *symbols;
  int args, results;
  Modules modules;
  const bool *is_read;  // by variable
};

// These two are as in kernels/prelude.cuh and kernels/transfer.cu.
typedef struct Failure {
  const char *origin, *what;
  int64_t limit, value;
} Failure;

typedef struct Transfer {
  void *to;
  const void *from;
  size_t bytes;
} Transfer;

enum { MOST_TRANSFERS = 64, MOST_RECORDINGS = 48, MOST_SIGHTINGS = 256 };

// Pinned memory that kernels read and write.
typedef struct Mailbox {
  Failure failure;
  Transfer downloads[MOST_TRANSFERS];
} Mailbox;

typedef struct Recording {
  uint64_t *key;
  int key_words;
  uint64_t hash, last_used;
  CUgraphExec graph;
} Recording;

struct DeviceFrame {
  CudaBackend *backend;
  CUstream stream;
  bool busy;  // work was put on the stream since the last wait
  char *arena, *staging;
  size_t arena_bytes, staging_bytes;
  Mailbox *mailbox;
  void *status;
  uint64_t *scratch;  // for one run: the addresses of its tensors, and its key
  int scratch_words;
  Recording recordings[MOST_RECORDINGS];
  uint64_t sightings[MOST_SIGHTINGS];  // hashes of the last keys that have run once
  uint64_t clock, sighted;
  void *landings[2];  // where the last runs' host result was wanted
  StepTimes times;
  // For slices of a batch, whose copies take streams of their own. They are made at first need.
  CUstream up_stream, down_stream;
  CUevent handover;
  Bindings slice_bindings;
};

// ---- frame.c

MUST_USE Status frame_open(CudaBackend *backend, DeviceFrame **out_frame);
MUST_USE Status frame_open_copy_streams(DeviceFrame *frame);
// What `to` gets from now on waits for what `from` has got so far.
MUST_USE Status frame_hand_over(DeviceFrame *frame, CUstream from, CUstream to);
void frame_close(DeviceFrame *frame);
MUST_USE Status frame_wait(DeviceFrame *frame);  // reports a failed check

// ---- memory.c

MUST_USE Status device_reserve(const CudaBackend *backend, size_t bytes);  // against the limit
MUST_USE Status device_allocate(const CudaBackend *backend, size_t bytes, void **out_device);
void device_free(void *device, size_t bytes);
MUST_USE Status copy_and_wait(void *to, const void *from, size_t bytes, CUstream stream);
// Growing either drops the frame's recordings.
MUST_USE Status frame_reserve(DeviceFrame *frame, size_t arena_bytes, size_t staging_bytes);
void frame_free_memory(DeviceFrame *frame);

// ---- replay.c

// Puts the work that `enqueue` describes on the frame's stream. Work whose key has been seen before
// is recorded as a graph and replayed; the key must determine every launch.
MUST_USE Status frame_launch(DeviceFrame *frame, Launch *launch, const uint64_t *key, int key_words,
                             Status (*enqueue)(Launch *launch, void *context), void *context);
// Runs it as a graph inside a profiler's range, waits, and writes the graph to `path` for Graphviz.
MUST_USE Status frame_capture(DeviceFrame *frame, Launch *launch, const char *path,
                              Status (*enqueue)(Launch *launch, void *context), void *context);
void frame_drop_recordings(DeviceFrame *frame);

// ---- run.c

MUST_USE Status frame_run(DeviceFrame *frame, const Executable *executable, const Call *call);
