#pragma once

#include "ir/graph.h"

// Moves the L2 norms that lead up to a gated delta rule into it.
void fuse_unit_lengths(Graph *g, Region *region);
