// Integers that follow simply from a plan's host inputs, such as lengths that are sums of a mask.
// Each run works them out before the device starts.
#pragma once

#include "runtime/frame.h"

// Whether `host_value` can compute the node, given inputs like those in `slots`. If so, the plan
// serves only runs in which they are on the host.
bool claim_host_value(Plan *plan, const Slot *slots, const Node *node);

// The node's elements in the frame's run. Raises on `arena`, which holds them.
const int64_t *host_value(Arena *arena, Frame *frame, const Plan *plan, const Node *node);
