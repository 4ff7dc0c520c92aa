// What layers with a state keep of single tokens of ragged sequences, for speculative decoding.
#pragma once

#include "ir/ragged.h"
#include "onnx/lowering.h"

enum { MOST_KEPT_TOKENS = 8 };

int64_t kept_tokens(Lowering *l, const char *attribute);  // declines one that is out of range
// [sequences, capacity]: whether a slot is below both `counts` and `wanted`, the capture_count.
Node *captured_slots(Graph *g, Node *wanted, Node *counts, int64_t capacity);
// [sequences, capacity, ..]: the rows of `x` in the `slots` that are captured, and zeros elsewhere.
Node *captured_rows(Graph *g, Node *x, const Ragged *ragged, Node *slots);
