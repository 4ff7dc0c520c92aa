// A run with large host tensors is cut into pieces, so that one slice of its batch crosses the bus
// while another is computed. The pieces depend on sizes alone, so an input always gives the same
// bits.
#pragma once

#include "cuda/frame.h"

enum { MOST_SLICES = 4, MOST_PIECES = 2 * MOST_SLICES + 1 };

typedef struct Piece {
  int first_step, end_step;
  Slice slice;
  bool uploads, downloads;  // its own slice of the tensors
} Piece;

typedef struct Pieces {
  Piece items[MOST_PIECES];
  int count;
} Pieces;

// One piece, of no slice, unless more pay. It uses the frame's `slice_bindings`.
MUST_USE Status cut_into_pieces(DeviceFrame *frame, const Executable *executable, const Call *call,
                                Pieces *out_pieces);
// Sets the frame's `slice_bindings`.
MUST_USE Status bind_slice(DeviceFrame *frame, const Executable *executable, const Bindings *whole,
                           Slice slice);
