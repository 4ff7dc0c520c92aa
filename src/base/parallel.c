#include "base/parallel.h"

#include <pthread.h>
#include <stdatomic.h>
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
