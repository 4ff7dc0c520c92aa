// What layers with a state keep of single tokens of ragged sequences, for speculative decoding.
#pragma once

#include "ir/ragged.h"
#include "onnx/lowering.h"

enum { MOST_KEPT_TOKENS = 8 };

int64_t kept_tokens(Lowering *l, const char *attribute);  // declines one that is out of range
// [sequences, capacity]: whether a slot is below both `counts` and capture_count, at input `index`.
Node *captured_slots(Lowering *l, int index, Node *counts, int64_t capacity);
