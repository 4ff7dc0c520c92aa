// What happens to a node as it is made, and how its value is brought to the host.
#pragma once

#include "ir/graph.h"

// The most elements that a lowering may read as symbols.
enum { MAX_HOST_ELEMENTS = 1 << 16 };

// A simpler node with the value of `proto`, or NULL.
Node *simplify(Graph *g, const Node *proto);

// `proto` computed on the host, if it is small and its operands are there; else NULL.
Node *fold_on_host(Graph *g, const Node *proto);

// The elements of `x` if it is on the host already, as OP_HOST or as a constant; else NULL.
Sym **host_elements(Graph *g, const Node *x);

// `x` recomputed on the host from constants, sizes and arguments that are at hand there; or NULL
// if that takes the device. It ties the plan to the shape of `x`, but not to its elements.
Node *move_to_host(Graph *g, Node *x);
