// Rewriting that replaces several nodes together, which a rule cannot.
#pragma once

#include "ir/by_node.h"

// Puts its replacement in the place of each node that has one, also among the operands of
// replacements. None of those may need the node that it replaces.
void substitute(Graph *g, Region *region, NodeMap replacements);
