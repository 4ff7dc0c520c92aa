// Attention with masks, windows, a cap on its scores and sinks, in terms of simpler nodes.
// Heads are laid out as ir_attention takes them: [batch, length, heads, size].
#pragma once

#include "ir/fused.h"

// Between our layout and that of caches, [batch, heads, length, size].
Node *swap_heads(Graph *g, Node *x);
// From our layout to [batch, groups, heads / groups, length, size], widened.
Node *heads_by_group(Graph *g, Node *x, Sym *groups);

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

double attending_scale(Graph *g, const Attending *a);  // never 0
// Gives [batch, queries, heads, value size].
Node *attend(Graph *g, Attending a);
