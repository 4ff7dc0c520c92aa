// Views as an address and strides, for kernels that copy an operand without looking at it.
#pragma once

#include "cuda/kernel.h"

// Counted in elements. An axis of extent 1 has stride 0.
typedef struct Strided {
  Node *source;  // in memory
  Sym *offset, *stride[MAX_RANK];
} Strided;

// False if `node` is computed as it is read, or no strides describe it.
bool find_strides(Kernel *k, Node *node, Strided *out_view);

// Whether the last axis of `node` is a whole number of aligned, dense pieces of 16 bytes.
bool strided_has_pieces(Graph *g, const Node *node, const Strided *view);
