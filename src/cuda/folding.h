// A half-precision layer norm between linear layers takes no kernel of its own on Hopper. As
//   norm(x) W = (x gain) W / deviation - (gain W) mean / deviation + shift W,
// the product that ends in x stores x gain and the moments of each tile's rows. The next product
// takes x gain as its input, and its epilogue supplies the rest; so does that of a residual sum.
// The weights stay as they are. Gains are divided by the largest, so that x gain cannot overflow.
//
// OP_SUMMED (product, addend, gain?) gives a *record* for each row of the sum x: with a gain,
// [x gain, x if `keeps_sum`, moments]; else x alone. The addend begins at `addend_start`
// in the rows of its operand, which may be another record.
// OP_NORMED (record, spread, shift) stands for the norm, as the input of a product or as such an
// addend. The vectors are its gain and shift, or what the product makes of them.
// Neither the product of the first nor the second itself is ever stored.
#pragma once

#include "cuda/kernel.h"

// For fewer elements, a norm's own kernel costs no more than its share of the products.
enum { LEAST_FOLDED = 1 << 18 };

// It comes before the work on weights is hoisted.
void fold_norms(Graph *g, const Target *target, Region *region);

// Whether the kernels that can fold take a linear layer.
bool is_hopper_linear(const Target *target, Graph *g, Node *node);

// The elements of a record, for a sum of `width`.
int64_t record_width(int64_t width, bool keeps_sum);
// The tensor at the start of whose rows a kernel finds those of `x`.
static inline Node *stored_rows(Node *x) { return x->op == OP_NORMED ? x->in[0] : x; }

// These are for the kernel of a product. The second defines what kernels/epilogue.cuh needs, for a
// result of [rows, columns].
bool folds_norm(const Kernel *k);
void define_epilogue(Kernel *k, Shape extents, int lanes);
