// Rules that make an attention node cheaper, whether it came from a pattern or from an operator.
#pragma once

#include "passes/rewrite.h"

// Takes broadcasts off the masks, a causal triangle out of them, and repeats out of the key heads.
Node *simplify_attention(Rewriter *r, Node *attention);
// A comparison of positions that always holds, such as iota >= 0 -> true
Node *settle_comparison(Rewriter *r, Node *comparison);

// Whether `node` is a number so far below zero that adding a score does not change it.
bool absorbs_scores(const Node *node);
// `x` without the factors that were applied to it, which go into `scale`, and without being widened
// from `dtype`. It looks through views.
Node *without_scale(Rewriter *r, Node *x, DType dtype, double *scale);
