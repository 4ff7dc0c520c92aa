// What the kernels of matrix products share: OP_LINEAR, OP_INTEGER_LINEAR and OP_MATMUL.
#pragma once

#include "cuda/kernel.h"

// For a linear layer, the rows are those of all leading axes.
typedef struct Product {
  Sym *batches, *rows, *columns, *depth;
} Product;

Product product_of(Graph *g, const Node *node);
// Whether float32 operands are split in two for tensor cores.
bool product_is_exact(const Target *target, const Node *node);
// Whether tensor cores serve the type, and are accurate enough.
bool product_suits_tensor_cores(const Target *target, Graph *g, const Node *node);
// Whether they also serve a linear layer whose rows lie at multiples of 16 bytes.
bool linear_is_aligned(const Target *target, Graph *g, Node *node);

// Defines EXACT, PAIRED and PAIR_UNIT, also for a convolution.
void define_exactness(Kernel *k);
// Defines those, T, W, M, N, K, LANES and `read_bias`, which leaves zeros as they are if there is
// no bias. Gives the lanes, which are up to `most_lanes`.
int define_product(Kernel *k, int most_lanes);
// Also defines the rest of what kernels/linear.cuh needs.
void define_linear(Kernel *k, int most_lanes);
