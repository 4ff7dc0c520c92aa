// Calls between two segments, to the functions of operators that have no form in the IR.
#pragma once

#include "runtime/frame.h"

// The call's inputs, and then its outputs, have the slots before `end_slot`.
MUST_USE Status run_host_call(Frame *frame, const HostCall *call, int end_slot);
