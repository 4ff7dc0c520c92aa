// The M rows of a product, cut into strips of TILE_M that each have one weight. With BOUNDS, each
// of the EXPERTS starts a new strip. With CHOICES, each row is one, and REPEATS share a row of
// input.
#pragma once
#include "warp_scan.cuh"

struct Strip {
  u32 top, end, first_input, expert;  // its rows end at top + TILE_M, or before that at `end`
};

struct Strips {
  u32 *bounds, *firsts;  // [EXPERTS + 1] in shared memory: where each one's rows and strips start
  u32 count;

  // By the whole block.
  __forceinline__ Strips(const Args &a, u32 *memory)
      : bounds(memory), firsts(memory + EXPERTS + 1) {
#if defined(BOUNDS)
    constexpr int OWN = EXPERTS / 32 + 1;
    if (threadIdx.x < 32) {
      u32 rows[OWN + 1], own = 0;
      EACH (i, OWN + 1) rows[i] = BOUNDS[min(threadIdx.x * OWN + i, u32(EXPERTS))];
      EACH (i, OWN) own += (rows[i + 1] - rows[i] + TILE_M - 1) / TILE_M;
      u32 before = warp_sum_before(own);
      EACH (i, OWN) {
        const u32 expert = threadIdx.x * OWN + i;
        if (expert <= EXPERTS) bounds[expert] = rows[i], firsts[expert] = before;
        before += (rows[i + 1] - rows[i] + TILE_M - 1) / TILE_M;
      }
    }
    __syncthreads();
    count = firsts[EXPERTS];
#elif defined(CHOICES)
    count = M;
#else
    count = (M + TILE_M - 1) / TILE_M;
#endif
  }

  __forceinline__ Strip find(const Args &a, u32 strip) const {
#if defined(BOUNDS)
    u32 expert = 0;
    EACH (bit, 10) {
      const u32 later = expert + (512 >> bit);
      if (512 >> bit < EXPERTS && later < EXPERTS && firsts[later] <= strip) expert = later;
    }
    const u32 top = bounds[expert] + (strip - firsts[expert]) * TILE_M;
    return {top, bounds[expert + 1], top, expert};
#elif defined(CHOICES)
    return {strip, strip + 1, u32(strip / REPEATS), u32(CHOICES[strip])};
#else
    return {strip * TILE_M, u32(M), strip * TILE_M, 0};
#endif
  }
};
