// Linear attention under the gated delta rule. For each token and head, in float32:
//
//   state *= exp(decay)
//   update = beta * (value - key . state), or the value itself without `beta`
//   state += key update^T
//   output = scale * query . state
#pragma once

#include "ir/fused.h"

// The operands of OP_GATED_DELTA, in order. Of two numbers of heads the smaller divides the larger,
// and neighbours share a head. The first three are of any float type, and the rest float32.
typedef struct GatedDelta {
  Node *query;  // [batch, length, query heads, key size]
  Node *key;    // [batch, length, key heads, key size]; no more heads than the value has
  Node *value;  // [batch, length, heads, value size]
  Node *state;  // [batch, heads, key size, value size]
  Node *decay;  // [batch, length, heads, key size or 1]; -inf is a gate of exactly 0
  Node *beta;   // [batch, length, heads, 1], or NULL
  double scale;
} GatedDelta;

// The node's results, in float32.
typedef enum {
  DELTA_OUTPUT,   // [batch, length, the larger of query heads and heads, value size]
  DELTA_STATE,    // after the last token
  DELTA_UPDATES,  // in the shape of the value
  DELTA_RESULTS
} DeltaResult;

// `state` and `decay` may be NULL, for zeros. The gates broadcast.
void ir_gated_delta(Graph *g, GatedDelta delta, Node *out_results[DELTA_RESULTS]);
Node *decompose_gated_delta(Graph *g, Node *pick);
