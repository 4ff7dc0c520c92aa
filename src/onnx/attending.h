// What the attention operators share: heads, and rotary positions.
// Heads are laid out as ir_attention takes them: [batch, length, heads, size].
#pragma once

#include "ir/attending.h"
#include "onnx/lowering.h"

// Integers from 0 to below `limit`, as int64. Unlike an index, a negative one is an error.
Node *check_position(Graph *g, Node *positions, Sym *limit);

Node *split_heads(Graph *g, Node *x, int64_t heads);  // of the last axis
Node *merge_heads(Graph *g, Node *x);

// Turns the leading channels of each head in pairs, by `cosines` and `sines` of shape
// [batch or 1, length, pairs]. A pair is two neighbours, or else one channel from each half.
Node *rotate_heads(Graph *g, Node *x, Node *cosines, Node *sines, bool interleaved);
// The same of x * gain, where `gain` is [size] or NULL, and with half precision left as float32.
Node *rotate_widened(Graph *g, Node *x, Node *gain, Node *cosines, Node *sines, bool interleaved);
// The rows of `table` at `positions`, which are checked.
Node *rotary_rows(Graph *g, Node *table, Node *positions);
