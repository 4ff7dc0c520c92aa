// Splits the claimed nodes of a graph into as few groups as their order allows.
#pragma once

#include "onnx/model.h"

// Where ONNX Runtime keeps a group's operands. It cannot bring another provider's sequence or
// optional to a device, and reads the elements of a sequence as if they were the host's.
typedef enum { OPERANDS_ON_HOST, OPERANDS_ON_SHARED_DEVICE, OPERANDS_OUT_OF_REACH } OperandHome;

// `reasons` has an entry for each node, NULL where it is claimed. Nodes that would have to hand a
// sequence or optional to ONNX Runtime, which a plugin cannot do, or take one that cannot reach
// them, get a reason here. Sets each node's group, from 0, or -1 if it is declined, and returns the
// number of groups. No path leaves a group and comes back, and the groups form no cycle.
int onnx_partition(Arena *arena, const OnnxModel *model, OperandHome home, const char **reasons,
                   int *out_groups);
