// The host's side of kernels/sequences.cuh.
#pragma once

#include "cuda/kernel.h"

typedef struct Sequences {
  Sym *batch, *length;
  Node *bounds;  // NULL, or an operand in memory
  Sym *first;    // NULL, or without bounds the token at which the first sequence starts
} Sequences;

void kernel_sequences(Kernel *k, const Sequences *sequences);
Sym *sequence_slots(Graph *g, const Sequences *sequences, int size);
// Defines `name` as the address of one of the node's several results, which may go unused.
void kernel_result(Kernel *k, const char *name, int result, DType dtype, Shape shape);
