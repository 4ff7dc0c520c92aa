// The thread that talks to other ranks, and the time limit on waiting for it.
//
// MLX has no time limit, and after one error its ring raises SIGPIPE or hangs. So it runs on a
// thread that blocks all signals, as do the threads that MLX starts from it, and the first failure
// ends communication for the process.
#pragma once

#include <stdbool.h>

#include "base/status.h"

typedef Status Errand(void *context);

// All but the last four functions need the turn. Taking it fails in the child of a fork.
MUST_USE Status watchdog_take_turn(void);
void watchdog_end_turn(void);

// Runs `errand` within the time limit. `context` is from malloc, and is still the caller's on
// success. On failure it is given up, as the thread may be using it yet.
MUST_USE Status watchdog_run(Errand *errand, void *context);

// The same on a copy of the `bytes` at `io_context`, which is copied back on success.
MUST_USE Status watchdog_ask(Errand *errand, void *io_context, size_t bytes);

MUST_USE Status watchdog_check(void);  // fails if the group is dead

// Consumes `cause`, and returns the error that every later errand gets too.
MUST_USE Status watchdog_give_up(Status cause);

// For an errand: whether its caller has stopped waiting.
bool watchdog_has_given_up(void);

// Returns whether the thread was idle, or became so in time.
bool watchdog_await(double seconds);

// For a process that exits: runs `errand`, unless the thread is busy or has failed.
void watchdog_run_last(Errand *errand, void *context, double seconds);

MUST_USE Status watchdog_set_limit(double seconds);
