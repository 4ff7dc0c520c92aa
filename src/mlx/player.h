// The state of one playing of a tape. Private to this folder. Errors are raised on the player's
// arena, and it owns every handle until then.
//
// MLX's graph is lazy, and its CPU allocator crashes where it should fail. So each call is counted
// as if nothing were freed before the next evaluation; one comes early when that sum grows large,
// and a call for which there is no room even then is an error.
#pragma once

#include "mlx/tape.h"

// Handles, or NULL in their place.
typedef VEC(MlxArray *) MlxArrays;

typedef struct Player {
  Arena arena;
  const MlxBridge *mlx;
  const TapeRun *run;
  const MlxCapabilities *can;
  const char *origin;  // of the node that is being translated
  Map leaves;
  VEC(struct Owner {
    MlxArrays *arrays;
    bool is_lazy;
  })
  owners;
  MlxArrays *temporary;  // released after each node
  MlxArrays *held;       // to the end: a second owner stops MLX from overwriting wrapped memory
  VEC(const Node *) checks;
  MlxArrays *verdicts;  // for each check, int64 scalars: whether it has failed, and on what
  MlxArrays batch;      // room for the arrays of an evaluation

  size_t foreign_bytes;  // what MLX held before the tape began
  size_t kept_bytes;     // what it holds for the tape, at most, apart from the pending calls
  size_t pending_bytes;
  size_t workspace_bytes;  // what the next call takes beyond its result and dense operands
  int pending_calls;
} Player;

static inline bool player_is_on_cpu(const Player *p) {
  return p->run->device == MLX_CPU || p->run->device == MLX_AS_METAL;
}

void player_init(Player *p);  // `mlx` and `run` are set, and the rest is zero
void player_deinit(Player *p);

// A list of `count` empty places that the player releases at its end. Each evaluation computes what
// the lazy lists hold; the others are for arrays that have been computed.
MlxArrays *player_list(Player *p, int count, bool is_lazy);
MlxArray **player_own(Player *p, MlxArrays *list);              // a new place
void player_set(Player *p, MlxArray **place, MlxArray *array);  // gives it a handle of its own
void player_release(Player *p, MlxArray **place);
void player_clear(Player *p, MlxArrays *list);

// These give temporaries.
MlxArray *player_call(Player *p, MlxCall call);
MlxArray *player_number(Player *p, DType dtype, Scalar value);
// This gives one that is held: the back end's memory, or with `copies` a few host elements.
MlxArray *player_tensor(Player *p, const Node *node, void *data, bool copies);
MlxInts player_shape(Player *p, const Node *node);

// Computes all that is pending, and raises the first check that has failed.
void player_evaluate(Player *p);

// Any node but an argument or a loop, on operands that are built.
MlxArray *translate(Player *p, const Node *node, MlxArray *const *in);
