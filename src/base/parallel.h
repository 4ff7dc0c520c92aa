// Spreads slow, independent jobs (compiling kernels, packing weights) over short-lived threads.
#pragma once

#include "base/status.h"

// Calls `job` for each index below `count`, and returns the first error.
MUST_USE Status parallel_for(int count, Status (*job)(void *context, int index), void *context);
