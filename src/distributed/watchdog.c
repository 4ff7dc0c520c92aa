#include "distributed/watchdog.h"

#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/library.h"
#include "mlx/thread.h"

#define LIMIT_VARIABLE "ONNXRUNTIME_EP_MLX_DISTRIBUTED_TIMEOUT"
enum { DEFAULT_SECONDS = 300, LONGEST_SECONDS = 1000000000, NANOSECONDS = 1000000000 };

static struct {
  pthread_mutex_t turn, lock;
  pthread_cond_t changed;
  const MlxEngines *engines;
  _Atomic(pid_t) process;  // in which the thread runs
  _Atomic(double) limit;   // 0 until a program sets it
  Errand *errand;
  void *context;
  const char *message;
  Status failure;
} worker = {.turn = PTHREAD_MUTEX_INITIALIZER,
            .lock = PTHREAD_MUTEX_INITIALIZER,
            .changed = PTHREAD_COND_INITIALIZER};

static void *work(void *unused) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, NULL);
  pthread_mutex_lock(&worker.lock);
  for (;;) {
    while (!worker.errand) pthread_cond_wait(&worker.changed, &worker.lock);
    pthread_mutex_unlock(&worker.lock);
    const char *message = worker.errand(worker.engines, worker.context);
    pthread_mutex_lock(&worker.lock);
    worker.message = message;
    worker.errand = NULL;
    pthread_cond_broadcast(&worker.changed);
  }
  return unused;
}

// Ring and MPI work on host memory, so any build of MLX serves any device.
static Status load_engines(void) {
  const MlxBridge *bridge;
  Status status = mlx_load(MLX_BUILD_CPU, &bridge);
  if (status) {
    Status second = mlx_load(MLX_BUILD_CUDA, &bridge);
    status_free(second);
    if (second) return status;
  }
  status_free(status);
  Dl_info file;
  void *library;
  dladdr(bridge, &file);
  TRY(library_open(file.dli_fname, &library));
  return library_bind(library, (const char *[]){MLX_ENGINES_SYMBOL}, 1, (void *)&worker.engines);
}

static Status start_thread(void) {
  TRY(load_engines());
  pthread_t thread;
  int error = pthread_create(&thread, NULL, work, NULL);
  if (error) return fail(STATUS_PLATFORM, "cannot start a thread for groups: %s", strerror(error));
  pthread_detach(thread);
  worker.process = getpid();
  return OK;
}

static Status read_limit(double *out_seconds) {
  if ((*out_seconds = worker.limit)) return OK;
  *out_seconds = DEFAULT_SECONDS;
  const char *text = getenv(LIMIT_VARIABLE);
  if (!text || !text[strspn(text, " \t")]) return OK;
  char *rest;
  *out_seconds = strtod(text, &rest);
  if (*out_seconds > 0 && !rest[strspn(rest, " \t")]) return OK;
  return fail(STATUS_INVALID, LIMIT_VARIABLE " is '%s', but must be seconds above 0, or inf", text);
}

// Returns whether the errand ended in time.
static bool await(Errand *errand, void *context, double seconds) {
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  int64_t nanoseconds = deadline.tv_nsec + (int64_t)(fmin(seconds, LONGEST_SECONDS) * NANOSECONDS);
  deadline.tv_sec += nanoseconds / NANOSECONDS;
  deadline.tv_nsec = nanoseconds % NANOSECONDS;
  pthread_mutex_lock(&worker.lock);
  worker.errand = errand;
  worker.context = context;
  pthread_cond_broadcast(&worker.changed);
  while (worker.errand && !pthread_cond_timedwait(&worker.changed, &worker.lock, &deadline)) {
  }
  bool ended = !worker.errand;
  pthread_mutex_unlock(&worker.lock);
  return ended;
}

Status watchdog_take_turn(void) {
  if (worker.process && worker.process != getpid())
    return fail(STATUS_PLATFORM, "a group does not survive a fork: start each rank on its own");
  pthread_mutex_lock(&worker.turn);
  return OK;
}

void watchdog_end_turn(void) { pthread_mutex_unlock(&worker.turn); }

static Status report_death(void) {
  return fail(STATUS_PLATFORM, "the group is dead: %s", worker.failure->message);
}

Status watchdog_give_up(Status cause) {
  worker.failure = cause;
  return report_death();
}

Status watchdog_run(Errand *errand, void *context) {
  double seconds;
  Status status = worker.failure ? report_death() : OK;
  if (!status) status = read_limit(&seconds);
  if (!status && !worker.process) status = start_thread();
  if (!status && !await(errand, context, seconds))
    return watchdog_give_up(fail(
        STATUS_PLATFORM,
        "another rank has died or stalled: no answer in %g s (" LIMIT_VARIABLE " sets the limit)",
        seconds));
  if (!status && worker.message) status = watchdog_give_up(mlx_status(worker.message));
  if (status) free(context);
  return status;
}

void watchdog_run_last(Errand *errand, void *context) {
  if (worker.process != getpid() || pthread_mutex_trylock(&worker.turn)) return;
  if (!worker.failure) {
    await(errand, context, INFINITY);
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
