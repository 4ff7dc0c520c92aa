// Builders of the fused nodes, and their decompositions. A decomposition is the node's meaning, its
// fallback on a back end without a kernel for the case, and its oracle in tests.
#pragma once

#include "ir/build.h"

// Over any axis; the node itself works on the last.
Node *ir_softmax(Graph *g, Node *x, int64_t axis);

// Normalises the last axis: (x - mean) / sqrt(variance + epsilon) * scale + shift. Without
// `centered` the mean counts as 0. `scale` and `shift` broadcast, and either may be NULL; the node
// takes those that are vectors of the type of `x`, as (x, scale?, shift?).
Node *ir_norm(Graph *g, Node *x, Node *scale, Node *shift, double epsilon, bool centered);

// x [.., k] times weight [n, k] transposed, plus bias [n] or NULL.
Node *ir_linear(Graph *g, Node *x, Node *weight, Node *bias);

// x [.., k] times weight [n, k] transposed, each int8 or uint8, as exact int32.
Node *ir_integer_linear(Graph *g, Node *x, Node *weight);

// Which rows of attention weights are zeros in place of NaN.
typedef enum { ZERO_NO_ROWS, ZERO_MASKED_ROWS /* all scores are -inf */, ZERO_NAN_ROWS } ZeroRows;

typedef struct Attention {
  Node *query;  // [batch, queries, heads, size]
  Node *key;    // [batch, keys, key heads, size]; the key heads divide the heads
  Node *value;  // [batch, keys, key heads, value size]
  Node *mask;   // added to the scaled scores, to which it broadcasts: [batch, heads, queries, keys]
  double scale;
  bool causal;  // query i sees the keys up to i + keys - queries
  ZeroRows zero_rows;
  Node *keep;     // bool, only with a mask: where it is false, the score counts as 0
  bool replaces;  // it also does where the mask is below REPLACING_MASK, which then hides a NaN
} Attention;

#define REPLACING_MASK (-1e20)

// Gives [batch, queries, heads, value size]. The node's operands are (query, key, value, mask?,
// keep?).
Node *ir_attention(Graph *g, Attention attention);
Attention attention_of_node(const Node *node);

enum { MAX_CONV_AXES = 3 };

typedef struct Convolution {
  int64_t groups;
  int64_t stride[MAX_CONV_AXES], dilation[MAX_CONV_AXES];
  Sym *before[MAX_CONV_AXES], *after[MAX_CONV_AXES];  // padding; negative amounts crop
} Convolution;

// Channels last: x [batch, spatial.., in] and weight [out, taps.., in / groups] give
// [batch, spatial.., out].
Node *ir_conv(Graph *g, Node *x, Node *weight, const Convolution *conv);

// Of float32 or float64 matrices [batch, n, n]: their inverses, or determinants as [batch, 1, 1].
Node *ir_eliminate(Graph *g, Node *a, bool inverts);

// uint64 random bits, new in each run. With `seed`, sessions repeat each other's sequence of runs.
// With `in_pairs`, elements 2 i and 2 i + 1 are equal.
Node *ir_random(Graph *g, Shape shape, const int64_t *seed, bool in_pairs);

// The `bits`-wide fields of uint8 `bytes`, low bits first along the last axis, as `count` elements
// of U8, or of I8 with their sign.
Node *ir_unpack(Graph *g, Node *bytes, int bits, DType dtype, Sym *count);
Node *ir_pack(Graph *g, Node *x, int bits);  // the inverse

Node *decompose_matmul(Graph *g, Node *node);
Node *decompose_softmax(Graph *g, Node *node);
Node *decompose_norm(Graph *g, Node *node);
Node *decompose_linear(Graph *g, Node *node);
Node *decompose_integer_linear(Graph *g, Node *node);
Node *decompose_attention(Graph *g, Node *node);
Node *decompose_conv(Graph *g, Node *node);
Node *decompose_eliminate(Graph *g, Node *node);
Node *decompose_random(Graph *g, Node *node);
Node *decompose_unpack(Graph *g, Node *node);
