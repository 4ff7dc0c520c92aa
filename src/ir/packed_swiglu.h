// A gated unit of two packed products, which one kernel can compute side by side.
#pragma once

#include "ir/packed.h"

// gate * sigmoid(gate) * linear, for two OP_PACKED_LINEAR of one input, shape and format. The
// node's operands are those of `gate`, then those of `linear`.
Node *ir_packed_swiglu(Graph *g, Node *gate, Node *linear);
Node *packed_swiglu_part(Graph *g, const Node *node, int part);  // 0 for the gate

Node *decompose_packed_swiglu(Graph *g, Node *node);
