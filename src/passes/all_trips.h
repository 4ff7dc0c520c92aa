// Computes a node of a loop's body for all trips at once. Such a value has a leading axis for the
// trips, which is 1 if they all share it.
#pragma once

#include "ir/build.h"

// `values` has those of the body's nodes. Gives NULL if an operand has none, or the
// operation has no such form.
Node *in_all_trips(Graph *g, const Node *loop, const Node *node, NodeMap values);

// Whether `x` takes `elements` or more in each trip, though none of its sources does.
bool outgrows(const Node *x, Node *const *sources, int count, int64_t elements);
