// Attention's weights are powers of two, counted from the largest score.
#pragma once

constexpr float LOG2_E = 1.442695041f;

__forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// What scores are counted from, if `top` is the largest. While all are masked, weights are 0 and
// not NaN.
__forceinline__ float base_of(float top) { return top == -INFINITY ? 0 : top; }
