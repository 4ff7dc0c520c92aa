// What the files of this folder share: the steps of a schedule, and the state of one run of it.
// A run raises its errors on its arena, and its memory is released however it ends.
#pragma once

#include "base/workers.h"
#include "cpu/schedule.h"
#include "cpu/view.h"
#include "ir/packed.h"
#include "mlx/tape.h"
#include "runtime/last_uses.h"

typedef struct Step Step;

typedef struct Run {
  Arena arena;
  const VectorCode *code;
  Pool *pool;
  const Options *options;
  Bindings *bindings;
  VEC(Block *) temporaries;  // each step lets go of its own
  const Step *step;
  const Memory *results;  // where those of the step's region are wanted, or NULL
} Run;

// Gives the step's value. It may be a view of an operand or of a temporary.
typedef View StepFunction(Run *run, const Node *node, const View *const *in);

enum { MOST_RESULTS = 3 };
// Sets those of several results that the node has.
typedef void SeveralFunction(Run *run, const Node *node, const View *const *in, View *out_results);

struct Step {
  const Node *node;
  StepFunction *function;  // a step has this, or `several`, or a `body`
  SeveralFunction *several;
  NodeList operands;
  int *in, *out;  // places
  int results;
  ValueList finished;  // places that nothing reads afterwards
  // For each result, the one of the region whose elements it is, counted from 1; or 0.
  const int *wanted;
  const struct Group *group;
  const Tape *tape;
  const Schedule *body;
};

struct Schedule {
  const Region *region;
  VEC(Step) steps;
  int places, most_operands;
  int *args, *results;  // places
  const int *overwritten;
};

// ---- run.c

int64_t run_eval(const Run *run, const Sym *sym);
Layout run_shape(const Run *run, const Node *node);  // dense
View run_temporary(Run *run, DType dtype, const Layout *shape);
View run_result(Run *run);  // dense memory for the step's value
View run_one_result(Run *run, int result, DType dtype, const Layout *shape);  // of several
// Whether the step may write its value over that operand.
bool run_may_overwrite(const Run *run, const View *const *in, int operand);
View run_dense(Run *run, const View *view);  // a copy, unless it is dense
StepFunction run_on_mlx;

// ---- move.c

StepFunction run_leaf, run_view, run_concat, run_pad, run_gather, run_scatter;
// Writes `x` into `to`, after `before` elements of each axis, and `filler` round it.
void pad_into(const View *to, const View *x, const int64_t *before, const void *filler);

// ---- lanes.c

enum { REGISTER_BYTES = 2048 };
typedef struct Register {
  _Alignas(64) char bytes[REGISTER_BYTES];
} Register;

int lane_size(DType dtype);
// The lanes of a stretch of a view whose layout is merged: in `spare`, or in the view itself.
const void *lanes_load(const VectorCode *code, const View *view, int64_t first, int64_t count,
                       Register *spare);
// `operand` and `result` are as for scalar_apply. Half precision is not rounded.
void lanes_apply(const VectorCode *code, Op op, DType operand, DType result, const void *const *in,
                 void *out, int64_t count);
View run_as_floats(Run *run, const View *view);  // float32, in any layout
const float *run_dense_floats(Run *run, const View *view);
// Memory for the step's value, in float32 if that is half precision, and that value once the memory
// is written.
View run_float_result(Run *run);
View run_narrowed(Run *run, const View *floats);

// ---- map.c

// Elementwise nodes of one shape, computed a register at a time.
enum { MOST_REGISTERS = 32 };
bool is_mapped(const Node *node);
// `members` are in order, and end with the step's node. It sets the step's operands.
void group_create(Graph *g, Step *step, NodeList members);
StepFunction run_group;

// ---- reduce.c, rows.c, layers.c, states.c

StepFunction run_reduce, run_softmax, run_norm, run_attention;
StepFunction run_linear, run_packed_linear, run_matmul, run_conv;
StepFunction run_selective_scan;
SeveralFunction run_gated_delta;
