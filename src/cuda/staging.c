#include "cuda/staging.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/parallel.h"
#include "base/workers.h"

// Waking a thread takes about as long as copying 256 KiB.
enum { LEAST_CHUNK = 32 << 10, MOST_CHUNKS = 32, LEAST_SHARED = 512 << 10, MOST_HELPERS = 7 };
// Each copy by the bus costs 2.5 us, beside its bytes.
enum { LEAST_SENT = 256 << 10 };

typedef struct {
  char *staging;
  const char *host;
  size_t bytes, chunk;
  int count;
  atomic_int next;
  atomic_bool staged[MOST_CHUNKS];
  atomic_int helpers;  // at work on it
} Job;

// The helpers sleep between jobs, and last as long as the process.
static struct {
  pthread_once_t once;
  pthread_mutex_t lock;
  pthread_cond_t posted;
  Job *job;
} crew = {PTHREAD_ONCE_INIT, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static size_t chunk_start(const Job *job, int chunk) {
  return (size_t)min64((int64_t)job->chunk * chunk, (int64_t)job->bytes);
}

// The GPU reads lines that lie dirty in some core's cache at less than half the speed of the bus.
static void copy_past_cache(char *to, const char *from, size_t bytes) {
  size_t done = 0;
#ifdef __SSE2__
  for (; (uintptr_t)to % 16 == 0 && done + 16 <= bytes; done += 16)
    _mm_stream_si128((__m128i *)(to + done), _mm_loadu_si128((const __m128i *)(from + done)));
  _mm_sfence();
#endif
  memcpy(to + done, from + done, bytes - done);
}

static bool stage_chunk(Job *job) {
  int chunk = job->next < job->count ? job->next++ : job->count;
  if (chunk >= job->count) return false;
  size_t start = chunk_start(job, chunk);
  copy_past_cache(job->staging + start, job->host + start, chunk_start(job, chunk + 1) - start);
  job->staged[chunk] = true;
  return true;
}

static void stage_rest(void *job, size_t task) {
  (void)task;
  while (stage_chunk(job)) continue;
}

static void *help(void *unused) {
  for (;;) {
    pthread_mutex_lock(&crew.lock);
    while (!crew.job || crew.job->next >= crew.job->count)
      pthread_cond_wait(&crew.posted, &crew.lock);
    Job *job = crew.job;
    job->helpers++;
    pthread_mutex_unlock(&crew.lock);
    stage_rest(job, 0);
    job->helpers--;
  }
  return unused;
}

static void start_helpers(void) {
  for (long i = min64(sysconf(_SC_NPROCESSORS_ONLN) / 2, MOST_HELPERS); i > 0; i--)
    status_free(thread_start(help, 0));
}

static void post(Job *job) {
  pthread_once(&crew.once, start_helpers);
  pthread_mutex_lock(&crew.lock);
  crew.job = job;  // one that it displaces goes on with the helpers that it has
  pthread_mutex_unlock(&crew.lock);
  pthread_cond_broadcast(&crew.posted);
}

static void withdraw(Job *job) {
  pthread_mutex_lock(&crew.lock);
  if (crew.job == job) crew.job = NULL;
  pthread_mutex_unlock(&crew.lock);
  while (job->helpers) sched_yield();
}

static void cut_into_chunks(Job *job) {
  job->chunk = align_up(job->bytes / MOST_CHUNKS + 1, LEAST_CHUNK);
  job->count = (int)ceil_div((int64_t)job->bytes, (int64_t)job->chunk);
}

Status upload_through(Launch *launch, void *device, void *staging, const void *host, size_t bytes) {
  Job job = {staging, host, bytes};
  cut_into_chunks(&job);
  if (bytes >= LEAST_SHARED) post(&job);
  Status status = OK;
  size_t sent = 0;
  for (int ready = 0; ready < job.count && !status;) {
    if (!job.staged[ready] && !stage_chunk(&job)) sched_yield();
    while (ready < job.count && job.staged[ready]) ready++;
    size_t end = chunk_start(&job, ready);
    if (end < bytes && end - sent < LEAST_SENT) continue;
    status = launch_copy(launch, (char *)device + sent, job.staging + sent, end - sent);
    sent = end;
  }
  if (bytes >= LEAST_SHARED) withdraw(&job);
  return status;
}

// The session's threads are mostly awake, and ours would wake too late.
void stage_at_once(void *staging, const void *host, size_t bytes) {
  if (bytes < LEAST_CHUNK) {
    memcpy(staging, host, bytes);
    return;
  }
  Job job = {staging, host, bytes};
  cut_into_chunks(&job);
  workers_run(min64((job.count + 1) / 2, MOST_HELPERS + 1), stage_rest, &job);
}
