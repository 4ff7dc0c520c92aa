// The state of building a schedule, for the files that add steps to one.
#pragma once

#include "cuda/schedule.h"
#include "ir/fused.h"

typedef struct Kernel Kernel;

// How the back end runs one operation that is not generated from an expression.
typedef struct KernelOp {
  Op op;
  // It may record guards. The first row of an operation that accepts a node runs it.
  bool (*accepts)(const Target *target, Graph *g, Node *node);
  void (*build)(Kernel *k);
  // Bit sets of operands. Others are computed inside the kernel, by kernel_reader, where that pays.
  uint32_t in_memory;   // dense, and aligned to 16 bytes
  uint32_t read_often;  // many times over, so little more than a view is computed inside
  bool has_epilogue;    // it stores by kernel_writer, so elementwise nodes after it join the kernel
  bool turns_result;    // it can write single elements, so a transpose after those joins too
  bool takes_pairs;     // its second operand may be paired (pairs.h)
} KernelOp;

const KernelOp *find_kernel_op(const Target *target, Graph *g, Node *node);  // or NULL

// Where one node is computed.
typedef struct Placement {
  bool stored;  // in memory; if not, it is part of the kernels that use it
  bool had_turn;
  const KernelOp *kernel;
  Node *anchor;  // of a stored node: the one whose kernel writes it, or NULL for a map
  Buffer *buffer, **several;
  int users;
  struct Fusion *fusion;  // fusion.h; or NULL
} Placement;

typedef struct Scheduler {
  Graph *g;
  const Target *target;
  Schedule *schedule;
  Modules *modules;
  BY_NODE(Placement) placements;  // nodes made since placing are never stored
  VEC(Buffer *) in_arena;         // by their first steps, once all steps are added
  Sym *nested_bytes;
  bool is_body;     // of a loop
  Progress tracks;  // up to the last step of each
  int reach_count;  // of OP_REACH nodes, which share one buffer
  Buffer *reaches;
} Scheduler;

// ---- fusion.c

// Whether the node's elements are an expression that emit.c can write.
bool is_expression(const Node *node);
// The node whose memory a dense view shares, and the view's offset there in bytes; else `node`.
Node *dense_source(Graph *g, Node *node, Sym **out_offset);
void place_nodes(Scheduler *s, const Region *region, NodeList order);

// ---- schedule.c

// By the steps so far, or by those being added. Nodes are interned, so one that a kernel builds
// for itself may be one that a later step stores.
static inline bool is_stored(const Scheduler *s, const Node *node) {
  return AT(s->placements, node).stored && AT(s->placements, node).had_turn;
}
Sym *node_bytes(Graph *g, const Node *node);
Buffer *scratch_buffer(Scheduler *s, Sym *bytes);
Buffer *buffer_of(Scheduler *s, Node *stored);  // made at first use
Buffer *result_buffer(Scheduler *s, Node *several, int result, Sym *bytes);
Operand address_of(Scheduler *s, Node *node);  // of a node that is in memory
Operand buffer_address(Scheduler *s, Buffer *buffer);
Operand number_operand(Sym *value);
Step *add_step(Scheduler *s, const char *name, const Node *node, StepFunction *launch);
bool schedule_has_only_kernels(const Schedule *schedule);    // no loop, and no MLX
int add_operand(Scheduler *s, Step *step, Operand operand);  // gives its place among the words

// ---- tracks.c

// Puts the steps from `first` on one track, behind those that they depend on. They write `outputs`,
// and any buffer that no step took before.
void put_on_track(Scheduler *s, int first, Buffer *const *outputs, int output_count);
// Leaves one track, unless several are worth their cost.
void settle_tracks(Scheduler *s);
// Whether `a` is nowhere ahead of `b`.
bool progress_within(const Progress *a, const Progress *b);

// ---- stages.c

void find_stages(Scheduler *s, const Region *region, NodeList order, Buffer *const *results);

// ---- memory_plan.c

void lay_out_arena(Scheduler *s);

// ---- Steps

// Writes `node`, which may be stored already or not at all, to `buffer`.
void add_copy_step(Scheduler *s, Node *node, Buffer *buffer);
void add_kernel_steps(Scheduler *s, Node *root);
void add_loop_step(Scheduler *s, Node *loop);
// The region's arguments are in memory, and its results go to `results`.
void add_mlx_step(Scheduler *s, const Region *region, Buffer *const *results);
