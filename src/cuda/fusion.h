// What a kernel does beside computing its root: what runs inside it, and measuring.
#pragma once

#include "cuda/scheduler.h"
#include "ir/quantized.h"

// A tensor as [outer, length, inner], of which the middle is reduced. Zeroed, it is none.
typedef struct Run {
  Sym *outer, *length, *inner;
} Run;

// That of an OP_REDUCE which sums in float32 over neighbouring axes.
Run reduced_run(Graph *g, const Node *reduce);
// That along which `node` broadcasts `operand`.
Run spread_run(Graph *g, const Node *node, const Node *operand);
bool runs_are_same(Run a, Run b);
// Whether a block for each row is not much slower than spreading rows over the GPU. It guards.
bool run_suits_blocks(Graph *g, Run run);

// The reductions of one kernel. Its other nodes have an element either for each element of the run,
// or for each of its totals.
typedef struct Group {
  Run run;
  int element_index, total_index;  // as the placer numbers them
  bool writes_elements;            // the root is of the first kind
  NodeList reductions;             // each after those that it needs
} Group;

// A lone reduction has kernels of its own, for any size and type.
static inline bool is_group(const Group *group) {
  return group->reductions.count > !group->writes_elements;
}

enum { REACH_BYTES = 8 * 128 };  // the size of Reaches in kernels/prelude.cuh

typedef struct Fusion {
  Group group;
  Node *reach;               // the OP_REACH of this node
  int first_step, end_step;  // of those that store it
  // Of a transpose: the product whose kernel stores each element in its new place.
  const Node *permuted;
  // Of the second product of `byte_attention`, and of each node between that and the first:
  Node *scores, *softmax;
  bool is_inner;
  // Of an OP_REACH:
  int number;
  bool is_measured;  // by the kernel that stored its operand
} Fusion;

// Whether the kernel `byte_attention` takes these nodes, between which lie only elementwise ones.
bool is_byte_attention(Graph *g, const Node *scores, const Node *softmax, const Node *mixed);
extern const KernelOp byte_attention;

Fusion *fusion_of(Scheduler *s, const Node *node);  // made at first use
