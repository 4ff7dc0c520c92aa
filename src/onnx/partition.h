// Splits the claimed nodes of a graph into as few groups as their order allows.
#pragma once

#include "onnx/model.h"

// `reasons` has an entry for each node, NULL where it is claimed. Nodes that would have to hand a
// sequence or optional to ONNX Runtime, which a plugin cannot do, get a reason here.
// Sets each node's group, from 0, or -1 if it is declined, and returns the number of groups. No
// path leaves a group and comes back, and the groups form no cycle.
int onnx_partition(Arena *arena, const OnnxModel *model, const char **reasons, int *out_groups);
