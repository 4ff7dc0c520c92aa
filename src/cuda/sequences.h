// The host's side of kernels/sequences.cuh.
#pragma once

#include "cuda/kernel.h"

// `x` is [batch, length, ..], and `bounds` is NULL or an operand in memory.
void kernel_sequences(Kernel *k, Node *x, Node *bounds);
Sym *sequence_slots(Graph *g, Node *x, Node *bounds, int size);
// Defines `name` as the address of one of the node's several results, which may go unused.
void kernel_result(Kernel *k, const char *name, int result, DType dtype, Shape shape);
