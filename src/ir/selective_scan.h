// Mamba's selective scan. For each token and channel, in float32:
//
//   state = exp(step * rate) * state + value * key, or without the exp
//   output = query . state
#pragma once

#include "ir/fused.h"

typedef enum { SCAN_STEP, SCAN_RATE, SCAN_VALUE, SCAN_KEY, SCAN_QUERY, SCAN_STATE } ScanOperand;

// The axes of the operands before the state. Any may be 1, but the last: that is 1 in the step and
// the value, and whole in the others. The state lacks the first. All are float32.
enum { SCAN_TOKENS, SCAN_BATCH, SCAN_HEADS, SCAN_CHANNELS, SCAN_SIZE, SCAN_RANK };

// Gives [tokens + size, batch, heads, channels]: the outputs, and then the last state.
Node *ir_selective_scan(Graph *g, Sym *tokens, Node *const operands[SCAN_STATE + 1],
                        bool exponential);
Sym *selective_scan_tokens(Graph *g, const Node *node);
Node *decompose_selective_scan(Graph *g, Node *node);
