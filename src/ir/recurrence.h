// Recurrent layers: RNN, GRU and LSTM as ONNX defines them, after the product with their input.
#pragma once

#include "ir/fused.h"

typedef enum { CELL_RNN, CELL_GRU, CELL_LSTM } Cell;

static inline int cell_gates(int64_t cell) {
  return cell == CELL_LSTM ? 4 : cell == CELL_GRU ? 3 : 1;
}

// How a layer departs from the usual one, which has a fused node.
typedef struct CellVariant {
  // Activation number `which` of a direction: of the gates, of the candidate, of an LSTM's cell.
  Node *(*activate)(Graph *g, const void *context, int direction, int which, Node *x);
  Node *(*before_product)(Graph *g, Node *hidden);  // optional
  const void *context;
  Node *peepholes;    // [directions, 3 * hidden], or NULL
  bool coupled;       // an LSTM's forget gate is 1 - its input gate
  bool resets_state;  // a GRU applies its reset gate before the product, not after
} CellVariant;

typedef struct Recurrence {
  Cell cell;
  bool reverse;   // a second direction is reversed anyway
  Node *input;    // [steps, batch, directions, gates * hidden], with the biases
  Node *weight;   // [directions, gates * hidden, hidden]
  Node *hidden;   // [directions, batch, hidden]
  Node *extra;    // of that shape: an LSTM's cell, or the bias of a GRU's candidate's product
  Node *lengths;  // int64 [batch], from 0 to steps
  const CellVariant *variant;  // or NULL
} Recurrence;

// Gives [steps + 2, directions, batch, hidden]: the state after each step (zeros past a sequence's
// length), the last state, and the last `extra`. The node's operands are the five above, in order.
Node *ir_recurrence(Graph *g, const Recurrence *recurrence);
Node *decompose_recurrence(Graph *g, Node *node);
