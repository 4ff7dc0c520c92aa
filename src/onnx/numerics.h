// Numerical building blocks that several operator families share.
#pragma once

#include "ir/fused.h"

// For each of `targets` [batch, n], the first place in its row of ascending `bounds` [batch, count]
// whose value exceeds it, or else the last place. The rows are not empty. Gives int64.
Node *first_above(Graph *g, Node *bounds, Node *targets);

// Between each row of `a` [m, k] and each of `b` [n, k], as [m, n]. It works by a matrix product,
// so its error is relative to the squared lengths of the rows.
Node *squared_distances(Graph *g, Node *a, Node *b);

Node *mean_square(Graph *g, Node *x, uint32_t axes);
Node *inverse_deviation(Graph *g, Node *variance, double epsilon);
