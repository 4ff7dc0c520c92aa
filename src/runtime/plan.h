// A plan runs one segment of a program: from a point of its code to where a value is needed on the
// host, a loop goes round, or the program ends. It serves every run whose values there match its
// inputs and satisfy its guards. Once compiled it does not change, and any thread may run it.
#pragma once

#include "runtime/caches.h"
#include "runtime/code.h"
#include "runtime/slots.h"
#include "runtime/weights.h"

typedef struct Point {
  int instruction;
  int saved;  // how many values its lowering has saved so far
} Point;

// A tensor that the segment finds in a slot. Each Sym here is a constant or one variable.
typedef struct PlanTensor {
  int slot;
  Sym *item;  // its place there, from the variables that are bound before it
  DType dtype;
  Shape shape;
  uint32_t binds;  // the axes that set their variable; the others must equal theirs
  Sym **elements;  // if the plan reads it on the host
  Node *arg;       // if the device may read it
  bool on_host;    // if the run reads it there
} PlanTensor;

typedef struct PlanSlot {
  int slot;
  ValueKind kind;
  int count;
  int *results;       // where the segment sets the slot: which results go there
  const char *stack;  // not NULL: the result is appended, for the loop with this label
  // Of a sequence. Where the segment finds it, this binds the length. Where the
  // segment sets it, the results follow the tensors that this slot held at the start.
  const HeldSequence *held;
} PlanSlot;

typedef enum { FROM_DEVICE, FROM_HOST, FROM_INPUT, FROM_CACHE } ResultSource;

typedef struct PlanResult {
  Node *node;
  DType dtype;  // with `shape`, those of the node unless it holds a packed output
  Shape shape;
  Hints hints;
  bool to_host;
  int output;  // the program's output that it is, or -1
  ResultSource source;
  int index;          // among the region's results, or the plan's tensors
  const int *window;  // if it updates a cache's window: that, among the supplied arguments
} PlanResult;

typedef struct Plan {
  Arena arena;
  Graph graph;
  Point start, next;
  VEC(PlanSlot) inputs;
  VEC(PlanTensor) tensors;
  VEC(CacheGroup) cache_groups;
  NodeList supplied;  // arguments that each run makes for them
  VEC(PlanResult) results;
  VEC(PlanSlot) outputs;
  VEC(int) finished;   // slots that nothing needs afterwards
  HostCall host_call;  // on the last slots that were saved
  const char *host_call_label;
  bool uses_token, returns;
  const OnnxNode *timed_node;  // with `traces_each_node`

  Region region;
  VEC(int) arg_tensors;    // for each argument of the region; the supplied ones follow `tensors`
  const int *overwritten;  // for each result of the region
  Executable *executable;  // NULL if the device has nothing to do
  VEC(Constant *) tables;
  VEC(struct Derived *) derived;

  // The cache's, under its lock.
  int references;
  uint64_t last_used;
} Plan;

// What the plans of a program share.
typedef struct PlanContext {
  Code code;
  Weights weights;
  Backend *backend;
  // Hoisted constants, as a tree of tsearch. One thread at a time creates or destroys plans.
  void *derived;
} PlanContext;

// Traces and compiles the segment at `start` for the values in `slots`.
MUST_USE Status plan_create(PlanContext *context, Point start, const Slot *slots,
                            const Device *device, Plan **out_plan);
void plan_destroy(PlanContext *context, Plan *plan);

// Sets the variables from `slots`, and says whether the plan fits them. Guards are not checked.
bool plan_bind(const Plan *plan, const Slot *slots, Bindings *bindings);

// The first half of plan_create: fills in everything but the executable.
void plan_trace(Plan *plan, const PlanContext *context, const Slot *slots);
