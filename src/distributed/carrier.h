// What takes a group's data to the other ranks. Each function needs the watchdog's turn.
#pragma once

#include "distributed/launch.h"
#include "distributed/watchdog.h"
#include "mlx/engines.h"

enum { PIECE_BYTES = 16 << 20 };  // the most that one move takes or gives

// The context of an errand.
typedef struct Request {
  Launch launch;
  Membership members;
  int color, key;
  Move move;
} Request;

typedef struct Carrier {
  Status (*check)(Engine engine);  // says why it cannot be used here. It joins nothing
  Status (*join)(const Launch *launch, Membership *out_group);
  Errand *split;  // replaces the request's members
  Errand *release;
  // `in` is NULL to receive. The result lasts until the next move, and only `copy` may read it.
  Status (*move)(const Membership *group, const Move *move, const void *in,
                 const char **out_result);
  Status (*copy)(void *to, const void *from, size_t bytes);
} Carrier;

extern const Carrier host_carrier;         // MLX's ring, MPI and JACCL, on host memory
extern const Carrier *const nccl_carrier;  // on a GPU's memory or the host's; NULL on a Mac
