#include "mlx/thread.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "base/library.h"
#include "base/parallel.h"
#include "base/process.h"
#include "base/stop.h"

#ifdef __APPLE__
#define HOST_BRIDGE "libmlx_bridge_metal.dylib"
#else
#define HOST_BRIDGE "libmlx_bridge_cpu.so"
#endif

// MLX recurses over its graphs.
enum { STACK_BYTES = 256 << 20 };

typedef struct {
  MlxBuild build;
  const Options *options;
  Status (*job)(const MlxBridge *mlx, void *context);
  void *context;
  Status status;
  const bool *stop_flag;
} Request;

static _Atomic(const MlxBridge *) loaded[MLX_BUILD_COUNT], started[MLX_BUILD_COUNT];

static struct {
  pthread_mutex_t turn;  // held by a caller from asking until it has its answer
  pthread_mutex_t lock;
  pthread_cond_t changed;
  Request *request;
  _Atomic(pid_t) process;  // in which the thread runs
} worker = {.turn = PTHREAD_MUTEX_INITIALIZER,
            .lock = PTHREAD_MUTEX_INITIALIZER,
            .changed = PTHREAD_COND_INITIALIZER};

Status mlx_status(const char *message) {
  if (!message) return OK;
  bool no_memory = strstr(message, "out of memory") || strstr(message, "malloc]") ||
                   strstr(message, "bad_alloc");
  return fail(no_memory ? STATUS_NO_MEMORY : STATUS_PLATFORM, "MLX: %s", message);
}

Status mlx_load(MlxBuild build, const MlxBridge **out_bridge) {
  static const char *const files[] = {HOST_BRIDGE, "libmlx_bridge_cuda.so"};
  if ((*out_bridge = atomic_load(&loaded[build]))) return OK;
  void *library;
  TRY(annotate(
      library_open_beside(files[build], &library),
      "MLX does not load (pip install --force-reinstall 'onnxruntime-ep-mlx-c%s' mends it)",
      build == MLX_BUILD_CUDA ? "[cuda13]" : ""));
  const MlxBridge *bridge = NULL;
  TRY(library_bind(library, (const char *[]){MLX_BRIDGE_SYMBOL}, 1, (void *)&bridge));
  TRY(mlx_status(bridge->verify()));
  atomic_store(&loaded[build], *out_bridge = bridge);
  return OK;
}

const MlxBridge *mlx_if_started(MlxBuild build) { return started[build]; }

static Status serve(const Request *request) {
  const MlxBridge *mlx;
  TRY(mlx_load(request->build, &mlx));
  // The other half of the limit is for plans and for our own pools.
  if (!started[request->build])
    TRY(mlx_status(mlx->start((size_t)request->options->cache_limit_bytes / 2)));
  started[request->build] = mlx;
  stop_flag = request->stop_flag;
  return request->job(mlx, request->context);
}

static void *work(void *unused) {
  pthread_mutex_lock(&worker.lock);
  for (;;) {
    while (!worker.request) pthread_cond_wait(&worker.changed, &worker.lock);
    worker.request->status = serve(worker.request);
    worker.request = NULL;
    pthread_cond_broadcast(&worker.changed);
  }
  return unused;
}

Status mlx_run(MlxBuild build, const Options *options,
               Status (*job)(const MlxBridge *mlx, void *context), void *context) {
  TRY(check_not_forked(worker.process, "MLX"));
  Request request = {build, options, job, context, OK, stop_flag};
  pthread_mutex_lock(&worker.turn);
  if (!worker.process && !(request.status = thread_start(work, STACK_BYTES)))
    worker.process = getpid();
  if (!request.status) {
    pthread_mutex_lock(&worker.lock);
    worker.request = &request;
    pthread_cond_broadcast(&worker.changed);
    while (worker.request) pthread_cond_wait(&worker.changed, &worker.lock);
    pthread_mutex_unlock(&worker.lock);
  }
  pthread_mutex_unlock(&worker.turn);
  return request.status;
}
