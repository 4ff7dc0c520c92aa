// Rewriting that replaces several nodes together, which a rule cannot.
#pragma once

#include "ir/graph.h"

// Puts `replacements[id]`, where set, in the place of each node with an id below `count`, also
// among the operands of replacements. None of those may need the node that it replaces.
void substitute(Graph *g, Region *region, Node *const *replacements, int count);
