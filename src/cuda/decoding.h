// The nodes of a decoder's step as the CUDA back end runs them, each in one kernel.
#pragma once

#include "cuda/scheduler.h"
#include "ir/cached_attention.h"
#include "ir/packed.h"

enum { MOST_THIN_ROWS = 16, DENSE_BITS = 16 };

// A linear layer of few rows: gating(norm(x) * weights[0] + bias, norm(x) * weights[1]) + addend.
typedef struct ThinLinear {
  Node *x;
  // A half-precision weight has DENSE_BITS, and only `bytes`. The second is there only if gated.
  PackedWeight weights[2];
  Node *bias, *addend;  // [n], and of the result's shape; or NULL
  bool is_normed;       // by the root of the mean square, and then `gain` [k], if any
  Node *gain;
  double epsilon;
  const char *gating;  // NULL, or an expression in CUDA of the two products, `x` and `y`
} ThinLinear;

// The operands of OP_THIN_LINEAR. One that is absent repeats the first weight.
enum {
  THIN_INPUT,
  THIN_GAIN,
  THIN_BIAS,
  THIN_ADDEND,
  THIN_WEIGHTS,
  THIN_OPERANDS = THIN_WEIGHTS + 6
};

// Whether the kernel takes an OP_LINEAR or OP_PACKED_LINEAR.
bool is_thin_linear(const Target *target, Graph *g, Node *node);
// Of such a node, or of an OP_THIN_LINEAR. OP_GATED_LINEAR is the latter for more rows, with a
// gating and nothing else.
ThinLinear thin_linear_of_node(const Node *node);

// The result that the last step stores if that is a thin layer's, as for logits; or -1.
int final_thin_result(const Schedule *schedule);

// OP_APPEND_ATTEND is an OP_CACHED_ATTENTION that takes the caches without their new rows, and
// gives them with those. A late norm's `scaled` stands in the place of the query or the new keys.
// The lengths are absent if they are those with the new tokens.
enum { APPEND_ATTENDED, APPEND_CACHES, APPEND_RESULTS = APPEND_CACHES + 2 };

// OP_APPEND is two scatters that replace the same rows: its operands are (keys, values, indices,
// new keys, new values), and it gives the first two.

// Comes first in a kernel that updates two caches, KEYS and VALUES, which are results of its node.
// Each starts as a copy of its past, which is no work if they are one buffer.
void define_caches(Kernel *k, Node *const *pasts, int first_result);

// Whether the kernel takes an OP_CACHED_ATTENTION.
bool has_few_queries(const Target *target, Graph *g, Node *node);

void fuse_thin_linears(Graph *g, const Target *target, Region *region);
void fuse_appends(Graph *g, const Target *target, Region *region);
