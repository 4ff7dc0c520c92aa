// What has threads, locks or a GPU belongs to the process that made it.
#pragma once

#include <sys/types.h>

#include "base/status.h"

// Fails if `what` was made by another process, of which this is a fork. `owner` is 0 until it is.
MUST_USE Status check_not_forked(pid_t owner, const char *what);
