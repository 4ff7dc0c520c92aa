// Linear attention under the gated delta rule. For each token and head, in float32:
//
//   state *= exp(decay)
//   update = beta * (value - key . state), or the value itself without `beta`
//   state += key update^T
//   output = scale * query . state
#pragma once

#include "ir/fused.h"

enum { DELTA_STATE_OPERAND = 3, MOST_CAPTURED = 8 };

// The operands of OP_GATED_DELTA, in order. Of two numbers of heads the smaller divides the larger,
// and neighbours share a head. The first three are of any float type, and the next three float32.
typedef struct GatedDelta {
  Node *query;  // [batch, length, query heads, key size]
  Node *key;    // [batch, length, key heads, key size]; no more heads than the value has
  Node *value;  // [batch, length, heads, value size]
  Node *state;  // [sequences, heads, key size, value size]
  Node *decay;  // [batch, length, heads, key size or 1]; -inf is a gate of exactly 0
  Node *beta;   // [batch, length, heads, 1], or NULL
  // NULL: each batch entry is a sequence. Else the batch is 1, and this int32 [sequences + 1] says
  // where each starts. It rises from 0 to the length, whatever the user gave; some may be empty.
  Node *bounds;
  double scale;
  bool normalizes;   // each query and key is first divided by sqrt(its squares + epsilon)
  bool value_major;  // the last two axes of the state, also as a result, are the other way round
  int64_t captured;  // up to MOST_CAPTURED
  double epsilon;
} GatedDelta;

typedef enum {
  // [batch, length, the larger of query heads and heads, value size], in the type of the value.
  DELTA_OUTPUT,
  // After the last token, in float32. A kernel must allow it to be the operand's own memory.
  DELTA_STATE,
  // float32 [sequences, captured, heads, value size]: those of each sequence's first tokens, and
  // zeros past its end. The node lacks this result if it captures none.
  DELTA_UPDATES,
  DELTA_RESULTS
} DeltaResult;

// `state` and `decay` may be NULL, for zeros. The gates broadcast.
void ir_gated_delta(Graph *g, GatedDelta delta, Node *out_results[DELTA_RESULTS]);
GatedDelta gated_delta_of_node(const Node *node);
Shape gated_delta_shape(Graph *g, const GatedDelta *delta, DeltaResult result);
Node *ir_unit_length(Graph *g, Node *x, double epsilon);  // what `normalizes` does, in float32
Node *decompose_gated_delta(Graph *g, Node *pick);
