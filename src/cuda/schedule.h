// A region as a list of steps, over an arena laid out by liveness. Every size,
// address and launch dimension is a Sym, so a new shape only evaluates them. Immutable once built.
#pragma once

#include "base/options.h"
#include "cuda/modules.h"
#include "ir/batch.h"

// What a schedule is built for.
typedef struct Target {
  const Gpu *gpu;
  const Options *options;
} Target;

enum { BUFFER_ALIGNMENT = 256 };

// Steps of one track follow each other. In a recorded graph, tracks run side by side.
enum { MOST_TRACKS = 4 };

// For each track, how many steps of the schedule there are up to some last one of that track.
typedef struct Progress {
  int steps[MOST_TRACKS];
} Progress;

typedef enum { IN_ARENA, IN_ARGUMENT, IN_RESULT, IN_CONSTANT } Place;

typedef struct Buffer {
  Place place;
  int index;  // of an argument or result
  Constant *constant;
  Sym *bytes, *offset;       // the latter in the arena
  int first_step, end_step;  // its life in the arena
  BatchLayout layout;
  bool is_sliced;          // it holds a whole batch, of which the steps of a slice take their part
  bool is_early, is_late;  // it lives from the first step; to the last
  bool is_common;          // any step that takes it may write it, so those keep their order
  int written;             // steps up to the last that writes it
  Progress used;           // up to the last steps that take it
} Buffer;

// One 64-bit word that a step takes: a number, or the address of a buffer plus a number of bytes.
typedef struct Operand {
  Buffer *buffer;
  Sym *value;
} Operand;

// Kernel arguments may take 4 KiB.
enum { MAX_OPERANDS = 500 };

// One way to launch a kernel. A step uses the first whose condition holds.
typedef struct Variant {
  Sym *condition;    // NULL for always
  const char *name;  // a literal: the kernel is the function of this name in kernels/<name>.cu
  const char *defines;
  Sym *grid[3];  // NULL counts as 1; with a 0 the step does nothing
  int threads, shared_bytes;
  int cluster[3];         // blocks in a cluster; zeros for none
  int most_shared_bytes;  // if variants that differ only in `shared_bytes` are to share a binary
  bool needs_cache;       // it reads at random, so L1 is worth more than starting early
  Module *module;
} Variant;

typedef struct Launch Launch;
typedef struct Step Step;
typedef Status StepFunction(Launch *launch, const Step *step, uint64_t *words);

struct Step {
  const char *name;
  const char *origin;
  const Node *root;      // the node that it stores, alone or with the steps beside it
  StepFunction *launch;  // gets the operands' values
  VEC(Operand) operands;
  VEC(Variant) variants;
  const void *data;  // for `launch`
  Sym *condition;    // the step is left out of runs in which this is 0; NULL for none
  // Of a plain copy: the words with its two addresses. It does nothing if they are equal.
  int copy_from, copy_to;
  int track;
  Progress awaits;  // on other tracks, where the steps before it on its own have not
  Progress after;   // all that has finished when it starts
  double end;       // estimated, in microseconds from the start
};

// The steps that may run on slices of a batch, while other slices cross the bus: those before
// `head_end`, and those from `tail_start`. In a short schedule that never mixes entries, each of
// the two is all steps.
typedef struct Stages {
  const Batch *batch;  // NULL if there are none
  int head_end, tail_start;
  const bool *is_sliced;  // by argument
  VEC(const Buffer *) sliced;
} Stages;

// A run with more launches is not recorded as a graph. A stretch of MLX counts as more.
enum { MOST_RECORDED_LAUNCHES = 20000 };

typedef struct Schedule {
  VEC(Step *) steps;
  Sym *own_bytes;  // of the arena; the bodies of loops use what follows
  Sym *bytes;      // with those
  int tracks;
  Stages stages;
  Sym *launches;  // about how many kernels one run launches
} Schedule;

typedef VEC(Module *) Modules;

// Raises on the graph's arena. `modules` receives references, which the caller loads and releases.
// Results from `first_unaligned` on may lie at any multiple of their size; it is INT_MAX but for
// the body of a loop.
Schedule *schedule_create(Graph *g, const Target *target, const Region *region, int first_unaligned,
                          Modules *modules);
// False for a region that runs as plain MLX, which has no float64 here.
bool schedule_uses_kernels(const Target *target, Graph *g, const Region *region);
// Rewrites the nodes whose kernels want their operands prepared. It comes before scheduling.
void adapt_to_kernels(Graph *g, Region *region);
void halve_products(Graph *g, Region *region);  // for `precision=fp16`
void schedule_print(const Schedule *schedule, int indent, Text *text);

// Whether the back end runs a node that could also be decomposed as it is.
bool schedule_keeps(const Target *target, Graph *g, Node *node);
