// The C face of MLX's distributed back ends: a second table in the bridge (mlx/distributed.cpp).
//
// All calls are made on the thread that the process keeps for groups. Errors are as in bridge.h.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "base/dtype.h"

#define MLX_ENGINES_SYMBOL "ort_mlx_engines"

typedef struct Membership {
  void *handle;  // the engine's own
  int rank, size;
} Membership;

typedef enum { MOVE_SUM, MOVE_MAX, MOVE_MIN, MOVE_GATHER, MOVE_SEND, MOVE_RECEIVE } MoveKind;

typedef struct Move {
  MoveKind kind;
  DType dtype;
  int count, peer;
} Move;

typedef struct MlxEngines {
  const char *(*is_available)(const char *backend, bool *out_available);
  const char *(*join)(const char *backend, Membership *out_group);
  const char *(*split)(void *group, int color, int key, Membership *out_group);
  void (*release)(void *group);
  void (*leave)(void *world);
  // The result replaces the operand in `io_data`, which has room for either.
  const char *(*move)(void *group, const Move *move, void *io_data);
} MlxEngines;

#ifdef __cplusplus
}
#endif
