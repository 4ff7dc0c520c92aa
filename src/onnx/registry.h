// The table of ONNX operators, and the decision whether a node is ours.
#pragma once

#include "onnx/lowering.h"

#define MICROSOFT "com.microsoft"

enum { ANY_COUNT = 1 << 30 };

typedef enum {
  TAKES_STORAGE = 1,    // float8, float4, int4 and int2, as their carriers
  TAKES_SEQUENCES = 2,  // and optionals
  // The tracer follows the node's bodies itself. The row's function only claims.
  IS_BRANCH = 4,
  IS_LOOP = 8,
} OpFlag;

// The layout in which an operator wants a constant input. The lowering still sees the input as the
// model has it, as a transpose of what is stored; its own transpose then cancels that one.
typedef struct WeightLayout {
  int input;
  // Sets the permutation from the model's axes to the stored ones. False if it has no wish.
  bool (*permutation)(const OnnxNode *node, int rank, int64_t *out_perm);
  // Weights of nodes that share their first input are stored one after another on axis 0.
  bool stacks;
} WeightLayout;

// The permutation that stores a matrix as [out, in], given `transB` if any.
bool store_outputs_first(const OnnxNode *node, int rank, int64_t *out_perm);

typedef struct OnnxOp {
  const char *domain, *name;
  int first, last;  // the versions that the row covers
  int most_inputs;
  void (*lower)(Lowering *l);
  int64_t variant;  // tells apart the rows that share a function
  int flags;
  const WeightLayout *weight;
} OnnxOp;

#define FAMILY(name) extern const OnnxOp name##_ops[];  // ends with a zeroed row
#include "onnx/families.def"
#undef FAMILY

// The tables of all families, then NULL.
extern const OnnxOp *const onnx_families[];

const OnnxOp *onnx_find_op(const OnnxNode *node);  // or NULL

// Why the node, or one in its bodies, is declined; NULL if it is ours. The text is in `arena`.
const char *onnx_decline_reason(Arena *arena, const OnnxNode *node);
