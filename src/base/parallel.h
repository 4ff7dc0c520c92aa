// Threads: short-lived ones for slow, independent jobs such as compiling, and ones that last.
#pragma once

#include "base/status.h"

// Calls `job` for each index below `count`, and returns the first error.
MUST_USE Status parallel_for(int count, Status (*job)(void *context, int index), void *context);

// A thread that nobody joins. It blocks all signals, which are the host's business, and so do the
// threads that it starts. `stack_bytes` may be 0 for the system's choice.
MUST_USE Status thread_start(void *(*work)(void *), size_t stack_bytes);
