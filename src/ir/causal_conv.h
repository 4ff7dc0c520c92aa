// A short convolution over the tokens of each channel, which continues from the samples that a
// state holds. With `all` the state followed by `x`, in float32:
//
//   output[t] = bias + sum_j weight[j] all[t + j dilation]
//   the next state = as many of the last samples of `all`
#pragma once

#include "ir/ragged.h"

enum { CAUSAL_STATE_OPERAND = 3 };

// The operands of OP_CAUSAL_CONV, in order.
typedef struct CausalConv {
  Node *x;       // [batch, length, channels]
  Node *weight;  // float32 [taps, channels]
  Node *bias;    // float32 [channels]
  Node *state;   // [sequences, channels, (taps - 1) dilation], in the type of `x`
  Node *bounds;  // NULL, or as for a GatedDelta
  int64_t dilation;
  bool activates;  // by SiLU
} CausalConv;

// In the shapes and the type of `x` and of the state. A kernel must allow the state to be the
// operand's own memory.
typedef enum { CAUSAL_OUTPUT, CAUSAL_STATE, CAUSAL_RESULTS } CausalResult;

void ir_causal_conv(Graph *g, CausalConv conv, Node *out_results[CAUSAL_RESULTS]);
CausalConv causal_conv_of_node(const Node *node);
Node *causal_windows(Graph *g, const CausalConv *conv);  // [batch, length, taps, channels]
Node *decompose_causal_conv(Graph *g, Node *pick);

// The `bounds` of this node and of a GatedDelta: they rise from 0 to the number of tokens even
// where those of `ragged` have failed their check.
Node *rising_bounds(Graph *g, const Ragged *ragged);
