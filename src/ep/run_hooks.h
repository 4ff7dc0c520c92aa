// What happens around each run of a session, on the caller's thread.
#pragma once

#include <sys/types.h>

#include "ep/api.h"
#include "ep/gpu.h"

// `process` is the one in which the session's back end was made, or 0 if it has none.
MUST_USE Status run_begin(pid_t process, const OrtRunOptions *options);
void run_end(const Gpu *gpu, Timeline *timeline);  // `gpu` is NULL for the CPU
