// Where the window of an output position lies in a convolution's input, with channels last.
#pragma once
#include "pairs.cuh"

constexpr Index TAPS = TAPS_Z * TAPS_Y * TAPS_X, DEPTH = TAPS * INPUTS, CHANNELS = GROUPS * INPUTS;

// A place in the input, or a step from one. Coordinates in the padding wrap around.
struct Place {
  Index z, y, x, offset;
};

__forceinline__ Place window_of(const Args &a, Index row, Index group) {
  const Index line = row / OUT_X, plane = line / OUT_Y;
  const Index z = plane % OUT_Z * STRIDE_Z - BEFORE_Z, y = line % OUT_Y * STRIDE_Y - BEFORE_Y,
              x = row % OUT_X * STRIDE_X - BEFORE_X;
  const Index position = IS_POINTWISE ? row : ((plane / OUT_Z * IN_Z + z) * IN_Y + y) * IN_X + x;
  return {z, y, x, position * CHANNELS + group * INPUTS};
}

__forceinline__ Place step_of(const Args &a, Index k) {
  const Index tap = k / INPUTS;
  const Index z = TAPS_Z > 1 ? tap / (TAPS_Y * TAPS_X) * DILATION_Z : 0,
              y = tap / TAPS_X % TAPS_Y * DILATION_Y, x = tap % TAPS_X * DILATION_X;
  return {z, y, x, ((z * IN_Y + y) * IN_X + x) * CHANNELS + k % INPUTS};
}

__forceinline__ bool is_inside(const Args &a, const Place &window, const Place &step) {
  return (!PADDED_Z || window.z + step.z < IN_Z) && (!PADDED_Y || window.y + step.y < IN_Y) &&
         (!PADDED_X || window.x + step.x < IN_X);
}

// For an element that came out as NaN, which an infinite or huge operand can make it falsely.
template <class Read>
__forceinline__ float plain_product(const Args &a, Index row, Index filter, Read input_at) {
  const Place window = window_of(a, row, filter / OUTPUTS);
  float sum = 0;
#pragma unroll 1
  for (Index k = 0; k < DEPTH && sum == sum; k++) {
    const Place step = step_of(a, k);
    const float x = is_inside(a, window, step) ? input_at(Index(window.offset + step.offset)) : 0;
    sum += x * weight_at(WEIGHT, filter * DEPTH + k, PAIR_UNIT);
  }
  return sum;
}
