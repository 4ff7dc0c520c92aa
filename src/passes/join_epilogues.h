// Where the parts of a merged linear layer all go through the same elementwise steps, as when they
// are dequantized, those steps move before the cut, and so into the layer's kernel.
#pragma once

#include "ir/fused.h"

static inline bool is_linear(const Node *node) {
  return node->op == OP_LINEAR || node->op == OP_INTEGER_LINEAR;
}

void join_epilogues(Graph *g, Region *region);
