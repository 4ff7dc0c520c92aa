// What the attention operators share: heads, masks, the attention itself, and rotary positions.
// Heads are laid out as ir_attention takes them: [batch, length, heads, size].
#pragma once

#include "onnx/lowering.h"

// Raises unless `x`, which the message calls `name`, has this rank.
Node *require_rank(Graph *g, Node *x, int rank, const char *name);
// Integers from 0 to below `limit`, as int64. Unlike an index, a negative one is an error.
Node *check_position(Graph *g, Node *positions, Sym *limit);

Node *split_heads(Graph *g, Node *x, int64_t heads);  // of the last axis
Node *merge_heads(Graph *g, Node *x);
// Between our layout and that of caches, [batch, heads, length, size].
Node *swap_heads(Graph *g, Node *x);

// In the order in which they are computed, which is also how ONNX's Attention numbers them.
typedef enum {
  SCORES_SCALED,
  SCORES_CAPPED,
  SCORES_MASKED,
  SCORES_WEIGHTS,
  SCORE_STAGES
} ScoreStage;

typedef struct Attending {
  Node *query, *key, *value;
  double scale;    // 0 for 1 / sqrt(size)
  double softcap;  // or 0
  // These two broadcast to [batch, heads, queries, keys]. NULL has no effect.
  Node *bias, *visible;
  Sym *causal_offset;  // query i sees the keys up to i + causal_offset; NULL for all
  Node *sinks;         // [heads] or NULL: a score that joins the softmax but has no value
  ZeroRows zero_rows;
  Node **out_scores;  // NULL, or room for SCORE_STAGES nodes of the query's type
} Attending;

void attending_add_bias(Graph *g, Attending *a, Node *bias);  // NULL adds nothing
void attending_restrict(Graph *g, Attending *a, Node *visible);
// Each query sees the keys from `left` before its position to `right` after it; -1 is no bound.
// `first`, int64, is the position of the first query: one value, or one for each batch entry.
void attending_window(Graph *g, Attending *a, Node *first, int64_t left, int64_t right);
// Whether each of `keys` is below its batch entry's `lengths`, as [batch, 1, 1, keys].
Node *keys_below(Graph *g, Sym *keys, Node *lengths);

// Gives [batch, queries, heads, value size].
Node *attend(Graph *g, Attending a);

// Turns the leading channels of each head in pairs, by `cosines` and `sines` of shape
// [batch or 1, length, pairs]. A pair is two neighbours, or else one channel from each half.
Node *rotate_heads(Graph *g, Node *x, Node *cosines, Node *sines, bool interleaved);
// The rows of `table` at `positions`, which are checked.
Node *rotary_rows(Graph *g, Node *table, Node *positions);
