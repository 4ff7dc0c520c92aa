// Sequences of different lengths whose tokens lie one after another. All of it stays on the device,
// and every index is in range even when the bounds fail their check.
#pragma once

#include "ir/indices.h"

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
