// The caller's wish to end a run early. Whatever may go round for long asks at each trip.
#pragma once

#include <stdbool.h>

#include "base/status.h"

// Of the run on this thread, or NULL. Another thread may set the flag at any time.
extern _Thread_local const bool *stop_flag;

MUST_USE Status stop_check(void);
