#include "distributed/group.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "distributed/watchdog.h"

static Group alone = {{.size = 1}}, joined;
static _Atomic(Group *) world;  // NULL until a program or a model asks for it

typedef struct {
  Engine engine;
  MlxGroup *parent;
  int color, key;
  bool available;
  Membership members;
} Request;

static Status ask(Errand *errand, Request *io_request) {
  Request *copy = malloc(sizeof *copy);
  if (!copy) return out_of_memory();
  *copy = *io_request;
  TRY(watchdog_run(errand, copy));
  *io_request = *copy;
  free(copy);
  return OK;
}

static Status ask_in_turn(Errand *errand, Request *io_request) {
  TRY(watchdog_take_turn());
  Status status = ask(errand, io_request);
  watchdog_end_turn();
  return status;
}

static const char *probe(const MlxEngines *engines, void *context) {
  Request *request = context;
  return engines->is_available(engine_name(request->engine), &request->available);
}

static const char *join(const MlxEngines *engines, void *context) {
  Request *request = context;
  return engines->join(engine_name(request->engine), &request->members);
}

static const char *split(const MlxEngines *engines, void *context) {
  Request *request = context;
  return engines->split(request->parent, request->color, request->key, &request->members);
}

static const char *release(const MlxEngines *engines, void *context) {
  engines->release(((Request *)context)->members.handle);
  return NULL;
}

static const char *leave(const MlxEngines *engines, void *handle) {
  engines->leave(handle);
  return NULL;
}

// mpirun counts a rank that does not finalize as failed. A ring is left to the system to close.
static void finalize_mpi(void) { watchdog_run_last(leave, joined.members.handle); }

bool group_engine_is_available(Engine engine) {
  if (engine == ENGINE_NCCL || engine == ENGINE_JACCL) return false;
  Request request = {.engine = engine == ENGINE_ANY ? ENGINE_RING : engine};
  status_free(ask_in_turn(probe, &request));
  return request.available;
}

static Status check_mpi(void) {
  Request request = {.engine = ENGINE_MPI};
  TRY(ask(probe, &request));
  if (!request.available)
    return fail(STATUS_PLATFORM,
                "Open MPI's library does not load: name it in MLX_MPI_LIBNAME, as in "
                "mpirun -x MLX_MPI_LIBNAME=libmpi.so.40");
  // MLX calls MPI_Init regardless, and a second call aborts the process.
  int (*initialized)(int *) = (int (*)(int *))dlsym(RTLD_DEFAULT, "MPI_Initialized"), is_taken = 0;
  if (initialized) initialized(&is_taken);
  if (!is_taken) return OK;
  return fail(STATUS_UNSUPPORTED, "another library has initialized MPI already: use ring");
}

static Status join_world(Engine engine, bool strict) {
  if (world == &joined) {
    if (engine == ENGINE_ANY || engine == joined.engine) return OK;
    return fail(STATUS_INVALID, "this process has joined a group on %s, and cannot join one on %s",
                engine_name(joined.engine), engine_name(engine));
  }
  Launch launch;
  TRY(launch_read(engine, &launch));
  if (launch.engine == ENGINE_ANY && strict)
    return fail(STATUS_INVALID, "this process is no rank on back end '%s': " HOW_TO_LAUNCH,
                engine_name(engine));
  if (launch.size == 1) {
    world = &alone;
    return OK;
  }
  if (launch.engine == ENGINE_MPI) TRY(check_mpi());
  Request request = {.engine = launch.engine};
  TRY(annotate(ask(join, &request), "joining %d ranks", launch.size));
  joined = (Group){request.members, launch.engine};
  world = &joined;
  return launch.engine == ENGINE_MPI && atexit(finalize_mpi) ? out_of_memory() : OK;
}

Status group_join(Engine engine, bool strict, Group **out_group) {
  TRY(watchdog_take_turn());
  Status status = join_world(engine, strict);
  *out_group = status ? NULL : world;
  watchdog_end_turn();
  return status;
}

Status group_split(Group *group, int color, int key, Group **out_group) {
  *out_group = NULL;
  if (color < 0) return fail(STATUS_INVALID, "the color is %d, but must be 0 or more", color);
  if (group->members.size == 1) {
    *out_group = &alone;
    return OK;
  }
  // The parts would share the ring's links, and could not work independently.
  if (group->engine == ENGINE_RING)
    return fail(STATUS_UNSUPPORTED, "the ring back end cannot split a group: use mpi");
  Group *part = malloc(sizeof *part);
  if (!part) return out_of_memory();
  Request request = {.parent = group->members.handle, .color = color, .key = key};
  Status status = ask_in_turn(split, &request);
  *part = (Group){request.members, group->engine};
  if (status) free(part);
  *out_group = status ? NULL : part;
  return status;
}

void group_release(Group *group) {
  if (!group || group == &alone || group == &joined) return;
  status_free(ask_in_turn(release, &(Request){.members = group->members}));
  free(group);
}

Status group_check_model(int64_t size) {
  const Group *group = world;
  Launch launch = {.size = group ? group->members.size : 0};
  if (group != &joined) TRY(launch_read(ENGINE_ANY, &launch));
  if (size && size != launch.size)
    return fail(STATUS_INVALID, "the model needs %" PRId64 " ranks, but there %s %d%s", size,
                launch.size == 1 ? "is" : "are", launch.size,
                launch.size == 1 ? ": " HOW_TO_LAUNCH : "");
  // A part of a sum would pass for the whole, unless the program has chosen to be alone.
  if (!size && !group && launch.engine == ENGINE_ANY)
    return fail(STATUS_INVALID, "the model needs a group, but there is none: " HOW_TO_LAUNCH);
  return OK;
}

Status group_of_model(int64_t size, Group **out_group) {
  TRY(group_check_model(size));
  *out_group = &alone;
  return size == 1 ? OK : group_join(ENGINE_ANY, false, out_group);
}
