// Groups on MLX's back ends that work in host memory: ring, MPI and JACCL.
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/library.h"
#include "distributed/carrier.h"
#include "mlx/thread.h"

static const MlxEngines *engines;
static void *mpi_world;

// The thread works on a copy, as it may outlast the caller's patience and memory.
typedef struct {
  void *handle;
  Move move;
  char data[];
} Piece;

// Any build of MLX serves any device.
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
  return library_bind(library, (const char *[]){MLX_ENGINES_SYMBOL}, 1, (void *)&engines);
}

typedef struct {
  Engine engine;
  bool is_available;
} Probe;

static Status probe(void *context) {
  Probe *p = context;
  return mlx_status(engines->is_available(engine_name(p->engine), &p->is_available));
}

static Status check(Engine engine) {
  if (!engines) TRY(load_engines());
  Probe found = {engine};
  TRY(watchdog_ask(probe, &found, sizeof found));
  if (found.is_available) return OK;
  if (engine == ENGINE_MPI)
    return fail(STATUS_PLATFORM,
                "Open MPI's library does not load: name it in MLX_MPI_LIBNAME, as in "
                "mpirun -x MLX_MPI_LIBNAME=libmpi.so.40");
  return fail(STATUS_PLATFORM,
              "the jaccl back end needs macOS 26.2 or later, with RDMA over Thunderbolt enabled");
}

static Status join(void *context) {
  Request *r = context;
  return mlx_status(engines->join(engine_name(r->launch.engine), &r->members));
}

static Status split(void *context) {
  Request *r = context;
  return mlx_status(engines->split(r->members.handle, r->color, r->key, &r->members));
}

static Status release(void *context) {
  engines->release(((Request *)context)->members.handle);
  return OK;
}

static Status leave(void *handle) {
  engines->leave(handle);
  return OK;
}

// mpirun counts a rank that does not finalize as failed. A ring is left to the system to close.
static void finalize_mpi(void) { watchdog_run_last(leave, mpi_world, INFINITY); }

// MLX calls MPI_Init regardless, and a second call aborts the process.
static bool mpi_is_taken(void) {
  int (*initialized)(int *) = (int (*)(int *))dlsym(RTLD_DEFAULT, "MPI_Initialized"), is_taken = 0;
  if (initialized) initialized(&is_taken);
  return is_taken;
}

static Status ask_join(const Launch *launch, Membership *out_group) {
  if (launch->engine == ENGINE_MPI && mpi_is_taken())
    return fail(STATUS_UNSUPPORTED, "another library has initialized MPI already: use ring");
  Request request = {.launch = *launch};
  TRY(watchdog_ask(join, &request, sizeof request));
  *out_group = request.members;
  if (launch->engine != ENGINE_MPI) return OK;
  mpi_world = request.members.handle;
  return atexit(finalize_mpi) ? out_of_memory() : OK;
}

static Status move_piece(void *context) {
  Piece *piece = context;
  return mlx_status(engines->move(piece->handle, &piece->move, piece->data));
}

static Status ask_move(const Membership *group, const Move *move, const void *in,
                       const char **out_result) {
  static Piece *last;
  free(last);
  last = NULL;
  size_t bytes = dtype_bytes(move->dtype, move->count);
  Piece *piece = malloc(sizeof *piece + bytes * (move->kind == MOVE_GATHER ? group->size : 1));
  if (!piece) return watchdog_give_up(out_of_memory());
  *piece = (Piece){group->handle, *move};
  if (in) memcpy(piece->data, in, bytes);
  TRY(watchdog_run(move_piece, piece));
  *out_result = (last = piece)->data;
  return OK;
}

static Status copy(void *to, const void *from, size_t bytes) {
  memcpy(to, from, bytes);
  return OK;
}

const Carrier host_carrier = {check, ask_join, split, release, ask_move, copy};
