// Groups of processes: the world, which is joined once, and those split from it.
#pragma once

#include "distributed/carrier.h"
#include "onnxruntime_ep_mlx_distributed.h"

struct OrtMlxGroup {
  Membership members;  // a process that is alone has no handle
  Engine engine;
  const Carrier *carrier;
};

typedef OrtMlxGroup Group;

bool group_engine_is_available(Engine engine);
MUST_USE Status group_join(Engine engine, bool strict, Group **out_group);
MUST_USE Status group_split(Group *group, int color, int key, Group **out_group);
void group_release(Group *group);

// Whether a model that needs `size` ranks, or any number if that is 0, may run. It joins nothing.
MUST_USE Status group_check_model(int64_t size);
MUST_USE Status group_of_model(int64_t size, Group **out_group);
