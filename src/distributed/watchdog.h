// The thread that talks to other ranks, and the time limit on waiting for it.
//
// MLX has no time limit, and after one error its ring raises SIGPIPE or hangs. So it runs on a
// thread that blocks all signals, as do the threads that MLX starts from it, and the first failure
// ends communication for the process.
#pragma once

#include "base/status.h"
#include "distributed/engines.h"

// Returns NULL, or MLX's message.
typedef const char *Errand(const MlxEngines *engines, void *context);

// All but the last two functions need the turn. Taking it fails in the child of a fork.
MUST_USE Status watchdog_take_turn(void);
void watchdog_end_turn(void);

// Runs `errand` within the time limit. `context` is from malloc, and is still the caller's on
// success. On failure it is given up, as the thread may be using it yet.
MUST_USE Status watchdog_run(Errand *errand, void *context);

// Consumes `cause`, and returns the error that every later errand gets too.
MUST_USE Status watchdog_give_up(Status cause);

// For a process that exits: runs `errand` with no limit, unless the thread is busy or has failed.
void watchdog_run_last(Errand *errand, void *context);

MUST_USE Status watchdog_set_limit(double seconds);
