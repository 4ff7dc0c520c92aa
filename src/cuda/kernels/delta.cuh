// What the kernels of the gated delta rule share.
#pragma once
#include "sequences.cuh"

// The values that a block takes of one state. The blocks of a state are neighbours.
struct StatePart {
  Index state, sequence;
  int head, left;

  __forceinline__ StatePart(int width) {
    const int parts = (VALUE_SIZE + width - 1) / width;
    state = blockIdx.x / parts, sequence = state / HEADS;
    head = state % HEADS, left = blockIdx.x % parts * width;
  }

  __forceinline__ Index element(int key, int value) const {
    return state * (KEY_SIZE * VALUE_SIZE) +
           (VALUE_MAJOR ? value * KEY_SIZE + key : key * VALUE_SIZE + value);
  }
};

// What a query or key is multiplied by.
__forceinline__ float norm_factor(const Args &a, float squares) {
  return NORMALIZES ? rsqrtf(squares + EPSILON) : 1;
}
