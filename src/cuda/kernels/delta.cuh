// What the kernels of the gated delta rule share.
#pragma once
#include "sequences.cuh"

// The values that a block takes of one state. The blocks of a state are neighbours.
template <int WIDTH>
struct StatePart {
  static constexpr int PARTS = (VALUE_SIZE + WIDTH - 1) / WIDTH;
  const int left = blockIdx.x % PARTS * WIDTH, head = blockIdx.x / PARTS % HEADS;
  const Index sequence = blockIdx.x / PARTS / HEADS;

  __forceinline__ Index element(int key, int value) const {
    return Index(blockIdx.x / PARTS) * (KEY_SIZE * VALUE_SIZE) +
           (VALUE_MAJOR ? value * KEY_SIZE + key : key * VALUE_SIZE + value);
  }
};

// What a query or key is multiplied by.
__forceinline__ float norm_factor(const Args &a, float squares) {
  return NORMALIZES ? rsqrtf(squares + EPSILON) : 1;
}
