#include "distributed/group.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "distributed/watchdog.h"

static Group alone = {{.size = 1}}, joined;
static _Atomic(Group *) world;  // NULL until a program or a model asks for it

static Status find_carrier(Engine engine, const Carrier **out_carrier) {
  *out_carrier = engine == ENGINE_NCCL ? nccl_carrier : &host_carrier;
  if (*out_carrier) return (*out_carrier)->check(engine);
  return fail(STATUS_UNSUPPORTED, "the nccl back end needs an NVIDIA GPU: use ring, mpi or jaccl");
}

bool group_engine_is_available(Engine engine) {
  Status status = watchdog_take_turn();
  if (!status) {
    const Carrier *carrier;
    status = find_carrier(engine == ENGINE_ANY ? ENGINE_RING : engine, &carrier);
    watchdog_end_turn();
  }
  status_free(status);
  return !status;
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
  if (launch.size == 1 && launch.engine != ENGINE_NCCL) {
    world = &alone;
    return OK;
  }
  joined.engine = launch.engine;
  TRY(find_carrier(launch.engine, &joined.carrier));
  TRY(annotate(joined.carrier->join(&launch, &joined.members), "joining %d ranks", launch.size));
  world = &joined;
  return OK;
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
  if (!group) return fail(STATUS_INVALID, "the group is NULL");
  if (color < 0) return fail(STATUS_INVALID, "the color is %d, but must be 0 or more", color);
  if (!group->members.handle) {
    *out_group = &alone;
    return OK;
  }
  // The parts would share the ring's links, and could not work independently.
  if (group->engine == ENGINE_RING || group->engine == ENGINE_JACCL)
    return fail(STATUS_UNSUPPORTED, "the %s back end cannot split a group: use mpi or nccl",
                engine_name(group->engine));
  Group *part = malloc(sizeof *part);
  if (!part) return out_of_memory();
  Request request = {
      .members = group->members, .color = color, .key = key < 0 ? group->members.rank : key};
  Status status = watchdog_take_turn();
  if (!status) {
    status = watchdog_ask(group->carrier->split, &request, sizeof request);
    watchdog_end_turn();
  }
  *part = (Group){request.members, group->engine, group->carrier};
  if (status) free(part);
  *out_group = status ? NULL : part;
  return status;
}

void group_release(Group *group) {
  if (!group || group == &alone || group == &joined) return;
  Status status = watchdog_take_turn();
  if (!status) {
    status = watchdog_ask(group->carrier->release, &(Request){.members = group->members},
                          sizeof(Request));
    watchdog_end_turn();
  }
  status_free(status);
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
  Launch launch = {.engine = world ? world->engine : ENGINE_ANY};
  if (size == 1 && !world) TRY(launch_read(ENGINE_ANY, &launch));
  *out_group = &alone;
  return size == 1 && launch.engine != ENGINE_NCCL ? OK : group_join(ENGINE_ANY, false, out_group);
}
