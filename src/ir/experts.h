// Mixtures of experts: choosing them, sorting rows by them, and products by each row's own weight.
#pragma once

#include "ir/packed.h"

enum { MOST_EXPERTS = 1024 };  // that kernels take; more are left to the decompositions

// int32 [rows, count]: where the largest of float32 `scores` [rows, n] are, the largest first, and
// of equal ones the earlier. NaN counts as the least. `count` is from 1 to n.
Node *ir_top(Graph *g, Node *scores, int64_t count);

// The results of OP_GROUP, all int32.
typedef enum {
  GROUP_KEYS,     // [n], ascending
  GROUP_SOURCES,  // [n]: where each of those came from; of equal keys the earlier comes first
  GROUP_PLACES,   // [n]: where each key went
  GROUP_BOUNDS,   // [groups + 1]: how many keys are below each number
  GROUP_RESULTS
} GroupResult;

// Sorts int32 `keys` [n], which are from 0 to below `groups`.
void ir_group(Graph *g, Node *keys, Sym *groups, Node *out_results[GROUP_RESULTS]);

typedef struct Routing {
  Node *experts;  // int32 [rows], in range
  Node *bounds;   // NULL, or if the experts ascend, their GROUP_BOUNDS
} Routing;

// The operands of OP_EXPERT_LINEAR are (x, experts, bytes, scales?, zeros?, bias?, bounds?).
typedef struct ExpertLinear {
  Node *x;  // [rows, k]. Without bounds also [rows / repeats, k], where neighbours share a row
  Routing routing;
  // Each part has a leading axis of experts, and a row of `bytes` holds exactly k fields. With 0
  // bits, `bytes` alone is the weight [experts, n, k], of the type of x.
  PackedWeight weight;
  Node *bias;  // [experts, n], or NULL
} ExpertLinear;

// [rows, n]: each row times its expert's weight transposed, plus that expert's bias.
Node *ir_expert_linear(Graph *g, ExpertLinear product);
ExpertLinear expert_linear_of_node(const Node *node);

// g * sigmoid(alpha * g) * (l + beta), where the gate g is at most `limit`, and l within it.
typedef struct Swiglu {
  double alpha, beta, limit;
} Swiglu;

Node *ir_swiglu(Graph *g, Node *gate, Node *linear, Swiglu unit);
// The same on the even and the odd columns of `product`, an OP_EXPERT_LINEAR, whose operands the
// node takes over.
Node *ir_expert_swiglu(Graph *g, Node *product, Swiglu unit);

// Gives [count, n] for `rows` [count, k], which all go to `expert`, a scalar.
typedef Node *ExpertFunction(Graph *g, const void *context, Node *rows, Node *expert);
// Any such function as a loop, for an `x` as in ExpertLinear.
Node *ir_by_expert(Graph *g, Node *x, Routing routing, ExpertFunction *function,
                   const void *context);

Node *decompose_top(Graph *g, Node *node);
Node *decompose_group(Graph *g, Node *pick);
Node *decompose_expert_linear(Graph *g, Node *node);
Node *decompose_expert_swiglu(Graph *g, Node *node);
