// The tracer follows a program's code with the sizes of one run, and builds the IR of one segment.
// Private to the trace_*.c files.
#pragma once

#include "runtime/plan.h"

typedef struct Binding {
  Value value;
  bool is_set;  // by this segment
  bool varies;  // it changes from trip to trip of a loop, so its elements are no constants
  bool to_host;
  const Value *previous;  // of a carried value: what this trip began with
  const char *stack;      // see PlanSlot
} Binding;

typedef struct Tracer {
  Plan *plan;
  Graph *g;
  const PlanContext *context;
  const Slot *slots;
  Map bindings;  // by slot
  VEC(int) touched;
  Map sizes, tensors_by_arg, results_by_node;
  Point at;
  bool ended;
  int regions;        // how many OP_LOOP bodies are being traced; the segment cannot end inside one
  Lowering lowering;  // of the current instruction
} Tracer;

// ---- trace_values.c: the segment's inputs and outputs

void tracer_init(Tracer *t, Plan *plan, const PlanContext *context, const Slot *slots);
Binding *binding_of(const Tracer *t, int slot);  // NULL until the segment touches the slot
Value slot_value(Tracer *t, int slot);
Value traced_value(Tracer *t, const OnnxValue *value);  // VALUE_NONE for NULL
Binding *set_slot(Tracer *t, int slot, Value value);
void set_value(Tracer *t, const OnnxValue *target, Value value);  // accepts NULL
PlanTensor *traced_input(const Tracer *t, const Node *arg);       // NULL if the node is none
const Tensor *input_tensor(const Tracer *t, const PlanTensor *input);
int add_result(Tracer *t, PlanResult result);
// These two end the segment. Inside a region they raise STATUS_STOP.
void end_segment(Tracer *t, Point next);
void end_program(Tracer *t, const OnnxValues *outputs);

// ---- trace.c

// Traces instructions until `t->at` reaches `end` or the segment ends.
void trace_until(Tracer *t, int end);
static inline void go_to(Tracer *t, int instruction) { t->at = (Point){instruction, 0}; }

// ---- trace_caches.c

// Lowers the current node, with windows for any caches that it keeps in the caller's memory.
void lower_with_caches(Tracer *t, const OnnxOp *op);
// Whether the next result, which is an output, is such a cache.
bool take_cache_output(Tracer *t, const Node *node);
void add_cache_results(Tracer *t);  // after the outputs

// ---- trace_control.c

void trace_control(Tracer *t, const Instruction *instruction);
