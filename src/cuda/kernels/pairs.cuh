// Exact float32 as three products of float16, for weights that are PAIRED (pairs.c).
//
// A slab of 32 floats becomes 16 words of high parts and 16 of low parts, in the same 128 bytes.
// Word i of each has elements i and 16 + i. The weights count in one PAIR_UNIT. Inputs are split as
// they are used, and each slab of them has its own unit: a power of two that brings its largest
// element near the end of float16's range. Sums count in twice PAIR_UNIT.
#pragma once
#include "mma.cuh"

__forceinline__ float half_of(u32 word, int half) { return widen(f16{u16(word >> 16 * half)}); }

// Element `i` of the weights.
template <class W>
__forceinline__ float weight_at(const W *weights, u64 i, float unit) {
  if (!PAIRED) return widen(weights[i]);
  const f16 *parts = (const f16 *)weights + i / 32 * 64 + i % 16 * 2 + i / 16 % 2;
  return (widen(parts[0]) + widen(parts[32])) * unit;
}

// A sum of exact products as a plain float. A huge or infinite operand can make it NaN falsely.
__forceinline__ float plain_sum(float sum, float unit) {
  return PAIRED ? fmaf(sum, 0, sum * (2 * unit)) : sum;
}

struct SlabScale {
  u32 bits;  // of a power of two with an odd exponent field, so that `unit` fits in a byte

  __forceinline__ SlabScale(u32 largest) : bits(max(largest & 0x7f000000, 16 << 23) | 1 << 23) {}
  __forceinline__ u32 unit() const { return bits - (15 << 23); }  // as bits; half the true one

  __forceinline__ void split(u32 &high, u32 &low, float first, float second) const {
    const float factor = __uint_as_float((268u << 23) - bits);
    first *= factor, second *= factor;
    high = pack_pair<f16>(first, second);
    low = pack_pair<f16>(first - half_of(high, 0), second - half_of(high, 1));
  }
};

#if __CUDA_ARCH__ >= 900
#include "hopper.cuh"

// A slab of a warp's 16 rows, as the left operand of a product.
struct PairedRows {
  u32 high[2][4], low[2][4];
  float units[2];

  // `load(out, k)` gives bytes 32 k to 32 k + 31 of the rows, as `load_matrices` does.
  template <class Load>
  __forceinline__ void take_paired(Load load) {
    EACH (k, 2) load(high[k], k), load(low[k], 2 + k);
  }

  template <class Load>
  __forceinline__ void take_floats(Load load) {
    u32 bits[4][4];
    float largest[2] = {};
    EACH (k, 4) load(bits[k], k);
    EACH (i, 16) largest[i % 2] = fmaxf(largest[i % 2], fabsf(__uint_as_float(bits[i / 4][i % 4])));
    u32 both = __byte_perm(__float_as_uint(largest[0]), __float_as_uint(largest[1]), 0x7632);
    EACH (i, 2) asm("max.u16x2 %0, %0, %1;" : "+r"(both) : "r"(__shfl_xor_sync(~0u, both, 1 + i)));
    const SlabScale scales[] = {both << 16, both};
    EACH (i, 2) units[i] = __uint_as_float(scales[i].unit());
    EACH (k, 2)
      EACH (i, 4)
        scales[i % 2].split(high[k][i], low[k][i], __uint_as_float(bits[k][i]),
                            __uint_as_float(bits[2 + k][i]));
  }

  // Starts the products with the paired tile at `right`. Tensor cores round their sums towards
  // zero. So each slab starts from nothing, takes its small terms first, and is added up outside.
  template <int COUNT>
  __forceinline__ void multiply(float (&partial)[COUNT], u32 right) {
    EACH (k, 2) pin(high[k]), pin(low[k]);
    const u64 tile = tile_descriptor(right, 0);
    wgmma_begin();
    EACH (k, 2) {
      wgmma<f16>(partial, low[k], tile + 2 * k, k > 0);
      wgmma<f16>(partial, high[k], tile + 2 * (2 + k));
    }
    EACH (k, 2) wgmma<f16>(partial, high[k], tile + 2 * k);
    wgmma_commit();
  }

  // Once those products have ended.
  template <int COUNT>
  __forceinline__ void add(float (&sums)[COUNT], float (&partial)[COUNT]) const {
    pin(partial);
    EACH (i, COUNT) sums[i] = fmaf(partial[i], units[i / 2 % 2], sums[i]);
  }
};
#endif
