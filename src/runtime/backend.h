// What the runtime asks of a back end. Each session has its own Backend, used from many threads.
#pragma once

#include "base/log.h"
#include "base/options.h"
#include "base/timeline.h"
#include "ir/graph.h"

typedef struct Backend Backend;
// All that one run at a time needs on the device: a stream, an arena, staging, recorded graphs.
typedef struct DeviceFrame DeviceFrame;
typedef struct Executable Executable;

// The dense elements of one tensor.
typedef struct Memory {
  void *data;
  size_t bytes;
  bool on_device;
} Memory;

static inline bool overlap(Memory a, Memory b) {
  return (char *)a.data < (char *)b.data + b.bytes && (char *)b.data < (char *)a.data + a.bytes;
}

// `count` runs of `bytes` each, which lie a pitch apart.
typedef struct RowCopy {
  char *to_device;
  const char *from_host;
  size_t to_pitch, from_pitch, bytes, count;
} RowCopy;

// Float32 weights that only products use. A row is `depth` long, in runs of `channels`.
typedef struct WeightMatrix {
  float *elements;
  int64_t rows, depth, channels;
} WeightMatrix;

typedef struct Call {
  Bindings *bindings;
  // As the region lists them, aligned to 16 bytes on the device. A result overlaps nothing, unless
  // it is exactly the argument that `overwritten_args` names for it.
  const Memory *args, *results;
  // If set, the work is finished when the call returns, and a back end that can measure it stores
  // the nanoseconds of its kernels here.
  int64_t *out_device_time;
} Call;

// For each result, the argument in whose memory it may be computed, or -1: the result is that
// argument with updates in place (`op_overwrites`), and nothing else needs the old value.
const int *overwritten_args(Graph *g, const Region *region);

typedef struct BackendMethods {
  bool stages_host_memory;  // it has read all host arguments before it writes a host result
  void (*destroy)(Backend *backend);

  // Optional. It follows the fusions, and what it does to weights is hoisted.
  void (*arrange)(const Backend *backend, Graph *g, Region *region);
  // Whether it has a kernel for a node that could also be decomposed. It may record guards.
  bool (*keeps)(const void *backend, Graph *g, Node *node);
  // Raises on the graph's arena. The executable refers to the graph, and only reads it afterwards.
  Executable *(*compile)(Backend *backend, Graph *g, const Region *region);
  void (*describe)(const Executable *executable, Text *text);  // optional
  void (*explain)(const Executable *executable);               // optional: calls explain_kernel
  void (*release_executable)(Executable *executable);          // optional

  // Memory that lasts: weights and tables.
  Status (*weight_create)(Backend *backend, size_t bytes, void **out_device);
  Status (*weight_write)(Backend *backend, void *device, const void *host, size_t bytes);
  void (*weight_destroy)(Backend *backend, void *device, size_t bytes);

  Status (*frame_create)(Backend *backend, DeviceFrame **out_frame);
  void (*frame_destroy)(DeviceFrame *frame);
  // The calls on one frame take effect in order. Host memory is done with when a call returns.
  Status (*allocate)(DeviceFrame *frame, size_t bytes, void **out_device);
  void (*deallocate)(DeviceFrame *frame, void *device, size_t bytes);
  Status (*copy)(DeviceFrame *frame, void *to_device, Memory from);
  Status (*copy_rows)(DeviceFrame *frame, RowCopy rows);  // optional, where each `copy` is costly
  Status (*run)(DeviceFrame *frame, const Executable *executable, const Call *call);
  // Waits for all work. It, or an earlier `run`, reports a check that has failed.
  Status (*finish)(DeviceFrame *frame);
} BackendMethods;

struct Backend {
  const BackendMethods *methods;
  Options options;
  Logger logger;
  Timeline *timeline;        // the session's; set by whoever creates the back end
  bool updates_host_memory;  // a result in the place of a host argument costs only what changes
  // Optional. It may give the elements a form of its own, and then returns their constant's `unit`.
  double (*recode_weights)(WeightMatrix matrix);
};

// With trace_fine each node is a segment of its own, so that it can be timed.
static inline bool traces_each_node(const Backend *backend) {
  return backend->options.trace_fine && *backend->options.trace;
}
