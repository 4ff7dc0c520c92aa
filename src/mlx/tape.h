// A region of the IR as plain MLX operations. A tape is made once for a plan, and played with the
// sizes of each run to build MLX's lazy graph.
#pragma once

#include "base/options.h"
#include "mlx/capabilities.h"
#include "mlx/thread.h"

typedef struct Tape Tape;

// The arguments of `region` may be any nodes. Raises on the graph's arena.
const Tape *tape_create(Graph *g, const Region *region);
void tape_describe(const Tape *tape, Text *text);  // a line for each node that computes

typedef struct TapeRun {
  const Tape *tape;
  Bindings *bindings;
  void *const *args;  // in the back end's memory
  MlxBuild build;
  int device;
  const Options *options;
  size_t room;  // the most bytes that MLX may hold for it at one time
  // Called on the MLX thread with the address of each result.
  Status (*deliver)(void *context, void *const *results);
  void *context;
} TapeRun;

MUST_USE Status tape_run(const TapeRun *run);
