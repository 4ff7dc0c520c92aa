// The state of one playing of a tape. Private to tape.c and translate.c. Errors are raised on the
// player's arena, and it owns every handle until then.
#pragma once

#include "mlx/tape.h"

typedef VEC(MlxArray *) MlxArrays;

typedef struct PendingCheck {
  const Node *node;
  MlxArray *failed, *value;  // int64 scalars
} PendingCheck;

typedef struct Player {
  Arena arena;
  const MlxBridge *mlx;
  const TapeRun *run;
  MlxArrays temporary;  // released as soon as they are operands of the results
  MlxArrays held;       // to the end: a second owner stops MLX from overwriting wrapped memory
  Map leaves;
  VEC(PendingCheck) checks;
} Player;

// The place for a new handle, which `owner` releases.
MlxArray **player_own(Player *p, MlxArrays *owner);
MlxArray *player_call(Player *p, MlxCall call);
MlxArray *player_alias(Player *p, MlxArrays *owner, MlxArray *array);
MlxArray *player_number(Player *p, DType dtype, Scalar value);
MlxInts player_shape(Player *p, const Node *node);

// Any node but an argument or a loop, on operands that are built.
MlxArray *translate(Player *p, const Node *node, MlxArray *const *in);
