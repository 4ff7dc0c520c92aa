// Sequences of different lengths whose tokens lie one after another. All of it stays on the device,
// and every index is in range even when the bounds fail their check.
#pragma once

#include "ir/build.h"

// All are int64.
typedef struct Ragged {
  Node *starts, *counts;    // [sequences]
  Node *sequence, *offset;  // [tokens]: whose each token is, and its place there
} Ragged;

// `bounds` [sequences + 1] must rise from 0 to `tokens`.
Ragged ragged_of_bounds(Graph *g, Node *bounds, Sym *tokens);

// The sequences, cut into tiles of their mean length. That takes at most twice as many tiles as
// there are sequences, however unequal those are.
typedef struct Tiles {
  Node *sequence;  // [tiles]
  Node *offset;    // [tiles, width]: the place in that sequence, which may be past its end
  Node *token;     // [tiles, width]; for padding, any token
  Node *place;     // [tokens]: where each is among all tiles
} Tiles;

Tiles ragged_tiles(Graph *g, const Ragged *ragged);
// Of any width. Tiles of one token are the tokens in their order.
Tiles ragged_tiles_of(Graph *g, const Ragged *ragged, Sym *width);

// The nearest of 0 to `limit` - 1.
Node *clamp_below(Graph *g, Node *x, Sym *limit);
// int64 `count` if it is from 0 to `most`; else the run fails with `what`, a literal.
Node *check_count(Graph *g, Node *count, Sym *most, const char *what);
// x [batch, length, ..] at `rows` [batch, count] of each entry, which are clamped.
Node *rows_of_entries(Graph *g, Node *x, Node *rows);
// `x` where `condition`, which lacks trailing axes of it, holds; elsewhere zeros.
Node *zero_unless(Graph *g, Node *condition, Node *x);
