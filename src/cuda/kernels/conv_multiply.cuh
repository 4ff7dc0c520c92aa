// The products of conv.cu. A stage in shared memory holds TILE_M rows and then TILE_N columns, each
// 128 bytes deep and swizzled. The blocks of 16 rows go to the warps in turn.
//
// For each stage a thread calls `prepare` once its own copies have landed, `multiply` once those of
// the block have, and then `settle`. It has finished reading the stage if that `frees` it.
#pragma once
#include "mma.cuh"

constexpr int THREADS = 32 * WARPS, BLOCKS_M = TILE_M / WARPS / 16, BLOCKS_N = TILE_N / 8;
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * 128;
constexpr int OWN_FILTERS = (TILE_N * 8 + THREADS - 1) / THREADS;

using Sums = float[BLOCKS_M][BLOCKS_N][4];

// A thread copies this chunk, and the one in each THREADS * 16 bytes that follow.
__forceinline__ u32 own_chunk() {
  return threadIdx.x / 8 * 128 + (threadIdx.x ^ threadIdx.x / 8) % 8 * 16;
}

__forceinline__ bool has_filter(int i) {
  return (i + 1) * THREADS <= TILE_N * 8 || i * THREADS + threadIdx.x < TILE_N * 8;
}

template <int COUNT>
__forceinline__ Fragment<COUNT> fragment(const u32 *registers) {
  Fragment<COUNT> made;
  EACH (i, COUNT) {
    made.high[i] = registers[i];
    if constexpr (same_type<T, float>) made.set(i, __uint_as_float(registers[i]));
  }
  return made;
}

// This warp's block `i` of rows, from byte 32 * k of their depth.
__forceinline__ void load_rows(u32 (&out)[4], u32 stage, int i, int k) {
  const u32 lane = threadIdx.x % 32, row = (i * WARPS + threadIdx.x / 32) * 16 + lane % 16;
  load_matrices(out, stage + row * 128 + ((2 * k + lane / 16) ^ lane % 8) * 16);
}

// Tensor cores round their sums towards zero, so exact ones stay short and are added up outside.
__forceinline__ void add_sums(Sums &sums, const Sums &partial) {
  EACH (i, BLOCKS_M)
    EACH (j, BLOCKS_N)
      EACH (e, 4) sums[i][j][e] += partial[i][j][e];
}

#if HOPPER
#include "hopper.cuh"

constexpr bool IN_BACKGROUND = true;

struct Multiplier {
  u32 stages;
  Sums sums, partial;

  __forceinline__ auto &target(int i) {
    return reinterpret_cast<float(&)[BLOCKS_N * 4]>(EXACT ? partial[i] : sums[i]);
  }

  // The low parts of the columns alternate between two places behind the stages.
  __forceinline__ u32 low_columns(Index step) const {
    return stages + STAGES * STAGE_BYTES + step % 2 * TILE_N * 128;
  }

  __forceinline__ void split_columns(u32 stage, Index step) {
    const auto at = [](u32 address) {
      return (u32 *)__cvta_shared_to_generic(address + own_chunk());
    };
    u32 *high = at(stages + stage + TILE_M * 128), *low = at(low_columns(step));
    Lanes<u32, 4> whole[OWN_FILTERS];
    EACH (i, OWN_FILTERS)
      if (has_filter(i)) whole[i] = load<4>(high, i * THREADS);
    EACH (i, OWN_FILTERS)
      if (has_filter(i)) {
        const Fragment<4> parts = fragment<4>(whole[i].lanes);
        store(high, i * THREADS,
              Lanes<u32, 4>{parts.high[0], parts.high[1], parts.high[2], parts.high[3]});
        if (EXACT)
          store(low, i * THREADS,
                Lanes<u32, 4>{parts.low[0], parts.low[1], parts.low[2], parts.low[3]});
      }
  }

  __forceinline__ void prepare(u32 stage, Index step) {
    if constexpr (same_type<T, float>) split_columns(stage, step);
    publish_shared();
  }

  __forceinline__ void settle(bool frees) {
    if (!same_type<T, float> && !frees) return;
    wgmma_wait<0>();
    if constexpr (EXACT) pin(target(0)), add_sums(sums, partial);
  }

  __forceinline__ void end() {
    wgmma_wait<0>();
    if constexpr (!EXACT)
      EACH (i, BLOCKS_M) pin(target(i));
  }

  // Floats are split in registers.
  __forceinline__ void multiply_floats(u32 stage, Index step) {
    static_assert(!same_type<T, float> || BLOCKS_M == 1);
    Fragment<4> rows[4];
    EACH (k, 4) {
      u32 whole[4];
      load_rows(whole, stages + stage, 0, k);
      rows[k] = fragment<4>(whole);
    }
    EACH (k, 4) pin(rows[k].high), pin(rows[k].low);
    const u32 high = stages + stage + TILE_M * 128;
    wgmma_begin();
    if constexpr (EXACT)
      EACH (k, 4) {
        wgmma<float>(target(0), rows[k].low, tile_descriptor(high, k), k > 0);
        wgmma<float>(target(0), rows[k].high, tile_descriptor(low_columns(step), k));
      }
    EACH (k, 4) wgmma<float>(target(0), rows[k].high, tile_descriptor(high, k));
  }

  __forceinline__ void multiply(u32 stage, Index step) {
    if constexpr (same_type<T, float>) {
      multiply_floats(stage, step);
    } else {
      const u32 rows = stages + stage + __shfl_sync(~0u, threadIdx.x / 128, 0) * 64 * 128;
      wgmma_begin();
      EACH (k, 4)
        EACH (i, BLOCKS_M)
          wgmma<T>(target(i), tile_descriptor(rows + i * WARPS * 16 * 128, k),
                   tile_descriptor(stages + stage + TILE_M * 128, k));
    }
    wgmma_commit();
  }
};
#else
constexpr bool IN_BACKGROUND = false;

struct Multiplier {
  u32 stages;
  Sums sums;

  __forceinline__ void prepare(u32, Index) {}
  __forceinline__ void settle(bool) {}
  __forceinline__ void end() {}

  __forceinline__ void multiply(u32 stage, Index) {
    Sums partial = {};
    Sums &target = EXACT ? partial : sums;
    const u32 lane = threadIdx.x % 32;
    const u32 column = stages + stage + (TILE_M + lane % 8 + lane / 16 * 8) * 128;
    EACH (k, 4) {
      Fragment<4> rows[BLOCKS_M];
      u32 registers[4];
      EACH (i, BLOCKS_M) {
        load_rows(registers, stages + stage, i, k);
        rows[i] = fragment<4>(registers);
      }
      EACH (j, BLOCKS_N) {
        if (j % 2 == 0)
          load_matrices(registers, column + j * 8 * 128 + ((2 * k + lane / 8 % 2) ^ lane % 8) * 16);
        const Fragment<2> columns = fragment<2>(registers + j % 2 * 2);
        EACH (i, BLOCKS_M) multiply_add<T, EXACT>(target[i][j], rows[i], columns);
      }
    }
    if constexpr (EXACT) add_sums(sums, partial);
  }
};
#endif
