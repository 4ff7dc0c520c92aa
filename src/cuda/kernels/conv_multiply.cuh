// The products of conv.cu. A stage in shared memory holds TILE_M rows and then TILE_N columns, each
// 128 bytes deep and swizzled. The blocks of 16 rows go to the warps in turn.
//
// For each stage a thread calls `prepare` once its own copies have landed, `multiply` once those of
// the block have, and then `settle`. It has finished reading the stage if that `frees` it.
#pragma once
#include "mma.cuh"

constexpr int THREADS = 32 * WARPS, BLOCKS_M = TILE_M / WARPS / 16, BLOCKS_N = TILE_N / 8;
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * 128;
// The columns of so many steps are split while their rows are on the way.
constexpr int SPLIT_AHEAD = !HOPPER || !same_type<T, float> || PAIRED ? 0 : STAGES < 2 ? STAGES : 2;
constexpr int OWN_FILTERS = (TILE_N * 8 + THREADS - 1) / THREADS;

using Total = Accumulator<T>;
using Sums = Total[BLOCKS_M][BLOCKS_N][4];

// A block has TEAMS teams of THREADS threads. Each has its own stages, and a part of the depth.
__forceinline__ u32 member() { return TEAMS > 1 ? threadIdx.x % THREADS : threadIdx.x; }
__forceinline__ u32 team() { return TEAMS > 1 ? __shfl_sync(~0u, threadIdx.x / THREADS, 0) : 0; }

// A thread copies this chunk, and the one in each THREADS * 16 bytes that follow.
__forceinline__ u32 own_chunk() { return member() / 8 * 128 + (member() ^ member() / 8) % 8 * 16; }

__forceinline__ bool has_filter(int i) {
  return (i + 1) * THREADS <= TILE_N * 8 || i * THREADS + member() < TILE_N * 8;
}

// 16 rows of a stage from `first`, from byte 32 * k of their depth, as `mma` takes them.
__forceinline__ void load_rows(u32 (&out)[4], u32 stage, u32 first, int k) {
  const u32 lane = threadIdx.x % 32;
  load_matrices(out, stage + (first + lane % 16) * 128 + ((2 * k + lane / 16) ^ lane % 8) * 16);
}

#if PAIRED
#include "pairs.cuh"

struct Multiplier {
  u32 stages;
  Sums sums;
  float partial[BLOCKS_N * 4];
  PairedRows rows;

  __forceinline__ void anticipate(Index) {}
  __forceinline__ void prepare(u32, Index) { publish_shared(); }
  __forceinline__ void begin() {}
  __forceinline__ void end() {}

  __forceinline__ void multiply(u32 stage, Index) {
    static_assert(BLOCKS_M == 1);
    rows.take_floats(
        [&](u32(&out)[4], int k) { load_rows(out, stages + stage, member() / 32 * 16, k); });
    rows.multiply(partial, stages + stage + TILE_M * 128);
  }

  __forceinline__ void settle(bool) {
    wgmma_wait<0>();
    rows.add(reinterpret_cast<float(&)[BLOCKS_N * 4]>(sums), partial);
  }
};
#elif HOPPER
#include "hopper.cuh"

__forceinline__ float rounded(float x) {
  Fragment<1> fragment;
  fragment.take<float, false>(0, __float_as_uint(x));
  return __uint_as_float(fragment.high[0]);
}

struct Multiplier {
  u32 stages;
  // Tensor cores round their sums towards zero, so exact ones stay short and are added up outside.
  Sums sums, partial;

  __forceinline__ auto &target(int i) {
    return reinterpret_cast<Total(&)[BLOCKS_N * 4]>(EXACT ? partial[i] : sums[i]);
  }

  // The low parts of the columns alternate between two places behind the stages.
  __forceinline__ u32 low_columns(Index step) const {
    return stages + STAGES * STAGE_BYTES + step % 2 * TILE_N * 128;
  }

  __forceinline__ void split_columns(u32 stage, Index step) {
    const auto at = [](u32 address) {
      return (float *)__cvta_shared_to_generic(address + own_chunk());
    };
    float *high = at(stages + stage + TILE_M * 128), *low = at(low_columns(step));
    Lanes<float, 4> whole[OWN_FILTERS];
    EACH (i, OWN_FILTERS)
      if (has_filter(i)) whole[i] = load<4>(high, i * THREADS);
    EACH (i, OWN_FILTERS)
      if (has_filter(i)) {
        // Tensor cores cut a float short. The factor makes their cut of the rest a rounding.
        for (float &x : whole[i].lanes)
          x = EXACT ? (x - __uint_as_float(__float_as_uint(x) & 0xffffe000)) * (1 + 0x1p-11f)
                    : rounded(x);
        store(EXACT ? low : high, i * THREADS, whole[i]);
      }
  }

  __forceinline__ void anticipate(Index steps) {
    EACH (step, SPLIT_AHEAD)
      if (step < steps) split_columns(step * STAGE_BYTES, step);
  }

  __forceinline__ void prepare(u32 stage, Index step) {
    if constexpr (same_type<T, float>)
      if (step >= SPLIT_AHEAD) split_columns(stage, step);
    publish_shared();
  }

  __forceinline__ void settle(bool frees) {
    if (!same_type<T, float> && !frees) return;
    wgmma_wait<0>();
    if constexpr (EXACT) {
      pin(target(0));
      EACH (i, BLOCKS_N * 4) sums[0][i / 4][i % 4] += target(0)[i];
    }
  }

  // The compiler must not clear the sums among the products.
  __forceinline__ void begin() {
    EACH (i, BLOCKS_M) pin(target(i));
  }

  __forceinline__ void end() {
    if constexpr (!EXACT) {
      wgmma_wait<0>();
      EACH (i, BLOCKS_M) pin(target(i));
    }
  }

  // Floats are split in registers.
  template <class F>
  __forceinline__ void multiply_floats(u32 stage, Index step) {
    static_assert(!same_type<T, F> || BLOCKS_M == 1);
    Fragment<4> rows[4];
    EACH (k, 4) {
      u32 whole[4];
      load_rows(whole, stages + stage, member() / 32 * 16, k);
      EACH (i, 4) rows[k].take<float, EXACT>(i, whole[i]);
    }
    EACH (k, 4) pin(rows[k].high);
    EACH (k, EXACT ? 4 : 0) pin(rows[k].low);
    const u32 high = stages + stage + TILE_M * 128;
    wgmma_begin();
    EACH (k, EXACT ? 4 : 0) {
      wgmma<F>(target(0), rows[k].low, tile_descriptor(high, k), k > 0);
      wgmma<F>(target(0), rows[k].high, tile_descriptor(low_columns(step), k));
    }
    EACH (k, 4) wgmma<F>(target(0), rows[k].high, tile_descriptor(high, k));
  }

  __forceinline__ void multiply(u32 stage, Index step) {
    if constexpr (same_type<T, float>) {
      multiply_floats<T>(stage, step);
    } else {
      const u32 rows = stages + stage + __shfl_sync(~0u, member() / 128, 0) * 64 * 128;
      wgmma_begin();
      EACH (k, 4)
        EACH (i, BLOCKS_M)
          wgmma<T, W>(target(i), tile_descriptor(rows + i * WARPS * 16 * 128, k),
                      tile_descriptor(stages + stage + TILE_M * 128, k));
    }
    wgmma_commit();
  }
};
#else
struct Multiplier {
  u32 stages;
  Sums sums;

  __forceinline__ void anticipate(Index) {}
  __forceinline__ void prepare(u32, Index) {}
  __forceinline__ void settle(bool) {}
  __forceinline__ void begin() {}
  __forceinline__ void end() {}

  __forceinline__ void multiply(u32 stage, Index) {
    const auto rows = [&](u32(&out)[4], int i, int k) {
      load_rows(out, stages + stage, (i * WARPS + member() / 32) * 16, k);
    };
    const auto columns = [&](u32(&out)[4], int j, int k) {
      load_rows(out, stages + stage, TILE_M + j * 16, k);
    };
    multiply_step<T, W, EXACT, 4>(sums, rows, columns);
  }
};
#endif
