// What the environment says about how this process was started. Nothing here opens a socket.
//
// MLX trusts these variables, and some mistakes in them would crash it, so they are checked first.
#pragma once

#include "base/status.h"

typedef enum { ENGINE_ANY, ENGINE_RING, ENGINE_MPI, ENGINE_NCCL, ENGINE_JACCL } Engine;

#define HOW_TO_LAUNCH "start the ranks with mpirun, or set MLX_RANK and MLX_HOSTFILE for each"

typedef struct Launch {
  Engine engine;  // ENGINE_ANY if the process is no rank
  int size, rank;
  char address[300];  // of NCCL's first rank, as HOST:PORT
} Launch;

const char *engine_name(Engine engine);
MUST_USE Status engine_parse(const char *name, Engine *out_engine);  // NULL is "any"

MUST_USE Status launch_read(Engine wanted, Launch *out_launch);
