// Turns products with an OP_DEQUANTIZE into OP_PACKED_LINEAR.
#pragma once

#include "ir/graph.h"

void fuse_packed(Graph *g, Region *region);
