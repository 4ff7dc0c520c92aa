#include "distributed/watchdog.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/options.h"
#include "base/parallel.h"
#include "base/stop.h"
#include "base/timeline.h"

#define LIMIT_VARIABLE "ONNXRUNTIME_EP_MLX_DISTRIBUTED_TIMEOUT"
enum { DEFAULT_SECONDS = 300, LONGEST_SECONDS = 1000000000, NANOSECONDS = 1000000000 };
enum { POLLING_NANOSECONDS = 500000 };

static struct {
  pthread_mutex_t turn, lock;
  pthread_cond_t changed;
  _Atomic(pid_t) process;  // in which the thread runs
  _Atomic(double) limit;   // 0 until a program sets it
  _Atomic(Errand *) errand;
  void *context;
  Status outcome;  // of the last errand
  _Atomic(Status) failure;
} worker = {.turn = PTHREAD_MUTEX_INITIALIZER,
            .lock = PTHREAD_MUTEX_INITIALIZER,
            .changed = PTHREAD_COND_INITIALIZER};

// Waking a thread takes longer than a small collective, so each side polls for a while first.
static void poll_until(bool is_busy) {
  for (int64_t end = timeline_now() + POLLING_NANOSECONDS;
       (worker.errand != NULL) != is_busy && timeline_now() < end;)
    sched_yield();
}

static void set_errand(Errand *errand) {
  pthread_mutex_lock(&worker.lock);
  worker.errand = errand;
  pthread_mutex_unlock(&worker.lock);
  pthread_cond_broadcast(&worker.changed);
}

static void *work(void *unused) {
  for (;;) {
    poll_until(true);
    pthread_mutex_lock(&worker.lock);
    while (!worker.errand) pthread_cond_wait(&worker.changed, &worker.lock);
    pthread_mutex_unlock(&worker.lock);
    worker.outcome = worker.errand(worker.context);
    set_errand(NULL);
  }
  return unused;
}

static Status read_limit(double *out_seconds) {
  if ((*out_seconds = worker.limit)) return OK;
  *out_seconds = DEFAULT_SECONDS;
  const char *text = variable(LIMIT_VARIABLE);
  if (!text) return OK;
  char *rest;
  *out_seconds = strtod(text, &rest);
  if (*out_seconds > 0 && !rest[strspn(rest, " \t")]) return OK;
  return fail(STATUS_INVALID, LIMIT_VARIABLE " is '%s', but must be seconds above 0, or inf", text);
}

// It wakes each second, as the only clock that all systems wait by may be set. A run that is
// terminated ends then, so that one whose peers answer leaves the group alive.
static Status await_errand(double seconds) {
  int64_t end = timeline_now() + (int64_t)(fmin(seconds, LONGEST_SECONDS) * NANOSECONDS);
  poll_until(false);
  pthread_mutex_lock(&worker.lock);
  Status status = OK;
  for (int64_t left; worker.errand && !status && (left = end - timeline_now()) > 0;) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t wake = now.tv_nsec + min64(left, NANOSECONDS);
    pthread_cond_timedwait(&worker.changed, &worker.lock,
                           &(struct timespec){now.tv_sec + wake / NANOSECONDS, wake % NANOSECONDS});
    if (worker.errand) status = stop_check();
  }
  if (worker.errand && !status)
    status = fail(STATUS_PLATFORM,
                  "another rank has died or stalled: no answer in %g s (" LIMIT_VARIABLE
                  " sets the limit)",
                  seconds);
  pthread_mutex_unlock(&worker.lock);
  return status;
}

bool watchdog_await(double seconds) {
  Status status = worker.process == getpid() ? await_errand(seconds) : OK;
  status_free(status);
  return !status;
}

static Status await(Errand *errand, void *context, double seconds) {
  worker.context = context;
  set_errand(errand);
  return await_errand(seconds);
}

Status watchdog_take_turn(void) {
  if (worker.process && worker.process != getpid())
    return fail(STATUS_PLATFORM, "a group does not survive a fork: start each rank on its own");
  pthread_mutex_lock(&worker.turn);
  return OK;
}

void watchdog_end_turn(void) { pthread_mutex_unlock(&worker.turn); }

static Status report_death(Status cause) {
  return fail(STATUS_PLATFORM, "the group is dead: %s", cause->message);
}

Status watchdog_check(void) { return worker.failure ? report_death(worker.failure) : OK; }

bool watchdog_has_given_up(void) { return worker.failure != OK; }

Status watchdog_give_up(Status cause) {
  worker.failure = cause;
  return report_death(cause);
}

Status watchdog_run(Errand *errand, void *context) {
  double seconds;
  Status status = watchdog_check();
  if (!status) status = read_limit(&seconds);
  if (!status && !worker.process && !(status = thread_start(work, 0))) worker.process = getpid();
  Status unanswered = status ? OK : await(errand, context, seconds);
  if (unanswered) return watchdog_give_up(unanswered);
  if (!status && worker.outcome) status = watchdog_give_up(worker.outcome);
  if (status) free(context);
  return status;
}

Status watchdog_ask(Errand *errand, void *io_context, size_t bytes) {
  void *copy = malloc(bytes);
  if (!copy) return watchdog_give_up(out_of_memory());
  TRY(watchdog_run(errand, memcpy(copy, io_context, bytes)));
  memcpy(io_context, copy, bytes);
  free(copy);
  return OK;
}

void watchdog_run_last(Errand *errand, void *context, double seconds) {
  if (worker.process != getpid() || pthread_mutex_trylock(&worker.turn)) return;
  if (!worker.failure) {
    status_free(await(errand, context, seconds));
    worker.failure = fail(STATUS_PLATFORM, "the process is exiting");
  }
  watchdog_end_turn();
}

Status watchdog_set_limit(double seconds) {
  if (!(seconds > 0))
    return fail(STATUS_INVALID, "the time limit is %g, but must be seconds above 0", seconds);
  worker.limit = seconds;
  return OK;
}
