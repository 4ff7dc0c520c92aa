// Transposes that change which axis is dense in memory.
#pragma once

#include "cuda/kernel.h"

// Whether `node` is one, large enough for tiles, that swaps two runs of axes.
bool is_plain_turn(Graph *g, Node *node);

// For a kernel without an anchor: builds it around such a transpose of all its elements, if it has
// one.
bool build_turning_map(Kernel *k);
