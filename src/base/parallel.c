#include "base/parallel.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

enum { MOST_THREADS = 16 };

typedef struct {
  Status (*job)(void *context, int index);
  void *context;
  int count;
  atomic_int next;
  _Atomic(Status) error;
} Work;

static void *take_jobs(void *argument) {
  Work *work = argument;
  for (int index; !work->error && (index = work->next++) < work->count;) {
    Status status = work->job(work->context, index), none = OK;
    if (status && !atomic_compare_exchange_strong(&work->error, &none, status)) status_free(status);
  }
  return NULL;
}

Status parallel_for(int count, Status (*job)(void *context, int index), void *context) {
  Work work = {.job = job, .context = context, .count = count};
  pthread_t helpers[MOST_THREADS];
  long cores = sysconf(_SC_NPROCESSORS_ONLN);
  int started = 0;
  while (started + 1 < count && started + 1 < cores && started + 1 < MOST_THREADS &&
         !pthread_create(&helpers[started], NULL, take_jobs, &work))
    started++;
  take_jobs(&work);
  while (started) pthread_join(helpers[--started], NULL);
  return work.error;
}

Status thread_start(void *(*work)(void *), size_t stack_bytes) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  if (stack_bytes) pthread_attr_setstacksize(&attributes, stack_bytes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  pthread_t thread;
  int error = pthread_create(&thread, &attributes, work, NULL);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return error ? fail(STATUS_PLATFORM, "cannot start a thread: %s", strerror(error)) : OK;
}
