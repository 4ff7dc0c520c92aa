// A product's part in the norms that are folded into it. cuda/folding.h gives the idea.
//
// A row of moments is MOMENT_UNITS units of two pairs of floats. The first pair holds how many
// follow, and each of those the sum and the sum of squares of one tile's columns.
#pragma once
#include "mma.cuh"

// A norm's value is `scale` times the gained element, plus `shift` times the gain, plus its bias.
struct alignas(8) Statistic {
  float scale, shift;
};

// Adds the norm of `gained`, but for its bias.
__forceinline__ float add_normed(float sum, float gained, float spread, Statistic row) {
  return fmaf(gained, row.scale, fmaf(spread, row.shift, sum));
}

#if NORMED_INPUT || NORMED_ADDEND
// Works out the statistics of a tile's rows, by THREADS threads in whole warps, in two halves
// between which its loads are under way. SHARERS share a row, and each loads EAGER units before it
// knows how many there are.
template <int THREADS, int SHARERS, int EAGER>
struct Moments {
  static constexpr int ITEMS = (TILE_M * SHARERS + 31) / 32 * 32,
                       PASSES = (ITEMS - 1) / THREADS + 1;
  Index top;
  u32 thread;
  Lanes<float, 4> units[PASSES][EAGER];

  __forceinline__ Lanes<float, 4> unit(const Args &a, u32 item, u32 i) const {
    const T *row = MOMENTS + min(top + item / SHARERS, M - 1) * MOMENTS_PITCH;
    return load<4>((const float *)row, min(item % SHARERS + i * SHARERS, MOMENT_UNITS - 1));
  }

  __forceinline__ void begin(const Args &a, Index first_row, u32 own) {
    top = first_row, thread = own;
    EACH (pass, PASSES) {
      const u32 item = thread + pass * THREADS;
      if (ITEMS % THREADS && item >= ITEMS) break;
      EACH (i, EAGER) units[pass][i] = unit(a, item, i);
    }
  }

  __forceinline__ void finish(const Args &a, Statistic *out) {
    EACH (pass, PASSES) {
      const u32 item = thread + pass * THREADS, part = item % SHARERS;
      if (ITEMS % THREADS && item >= ITEMS) break;
      EACH (i, EAGER) pin(units[pass][i].lanes);
      u32 count = __float_as_uint(units[pass][0].lanes[0]);
      if (SHARERS > 1) count = __shfl_sync(~0u, count, 0, SHARERS);
      float sum = 0, squares = 0;
      const auto add = [&](u32 i, const Lanes<float, 4> &pairs) {
        EACH (e, 2)
          if (2 * (part + i * SHARERS) + e - 1 < count)
            sum += pairs.lanes[2 * e], squares += pairs.lanes[2 * e + 1];
      };
      EACH (i, EAGER) add(i, units[pass][i]);
#pragma unroll 1
      for (u32 first = EAGER; 2 * first * SHARERS <= count; first += 4) {
        Lanes<float, 4> late[4];
        EACH (i, 4) late[i] = unit(a, item, first + i);
        EACH (i, 4) add(first + i, late[i]);
      }
      // In float32, the difference below loses far less than half precision does of such a row.
      const float mean = warp_combine<SHARERS>(sum, Sum()) * (1.f / NORM_WIDTH);
      const float variance =
          warp_combine<SHARERS>(squares, Sum()) * (1.f / NORM_WIDTH) - mean * mean;
      const float inverse = rsqrtf(op_max(variance, 0.f) + EPSILON);
      if (!part && item / SHARERS < TILE_M)
        out[item / SHARERS] = {inverse * NORM_GAIN, -mean * inverse};
    }
  }
};

// The units for each of `sharers` threads if the tiles before were `width` wide, up to `most`.
constexpr int likely_units(int width, int sharers, int most) {
  const int units = (NORM_WIDTH + width - 1) / width / 2 / sharers + 1;
  return units < most ? units : most;
}
#else
template <int THREADS, int SHARERS, int EAGER>
struct Moments {
  __forceinline__ void begin(const Args &, Index, u32) {}
  __forceinline__ void finish(const Args &, Statistic *) {}
};

constexpr int likely_units(int, int, int) { return 0; }
#endif

#if SUMMED
// These stand in for the generated writer.
using Kept = Units<T, LANES>;  // of the addend

struct Summed {
  Lanes<T, LANES> sum, gained;
  float2 moments;
};

__forceinline__ void write_early(const Args &a, Index row, Index group, Kept &kept) {
  kept = ((const Kept *)(ADDEND + row * ADDEND_PITCH))[group];
}

__forceinline__ Lanes<T, LANES> narrowed(const float (&x)[LANES]) {
  Lanes<u32, LANES / 2> pairs;
  EACH (i, LANES / 2) pairs.lanes[i] = pack_pair<T>(x[2 * i], x[2 * i + 1]);
  return bit_cast<Lanes<T, LANES>>(pairs);
}

__forceinline__ Summed summed(const float (&x)[LANES], const float (&gain)[LANES]) {
  float gained[LANES];
  EACH (e, LANES) gained[e] = x[e] * gain[e];
  Summed result = {narrowed(x), narrowed(gained), {-0.f, -0.f}};
  EACH (e, LANES) result.moments.x += x[e], result.moments.y = fmaf(x[e], x[e], result.moments.y);
  return result;
}

__forceinline__ void write_store(const Args &a, Index row, Index group, const Summed &result) {
  T *record = RECORD + row * RECORD_PITCH;
  if (MEASURES) store(record, group, result.gained);
  if (KEEPS_SUM) store(record + MEASURES * N, group, result.sum);
}

template <int LANE_COUNT>
__forceinline__ float2 combine_moments(float2 own) {
  return {warp_combine<LANE_COUNT>(own.x, Sum()), warp_combine<LANE_COUNT>(own.y, Sum())};
}

// Of one row of a tile of WIDTH columns from `edge`.
template <int WIDTH>
__forceinline__ void store_moments(const Args &a, Index row, Index edge, float2 moments) {
  float2 *pairs = (float2 *)(RECORD + row * RECORD_PITCH + (1 + KEEPS_SUM) * N);
  pairs[1 + edge / WIDTH] = moments;
  if (!edge) pairs[0] = {__uint_as_float((N - 1) / WIDTH + 1)};
}

// Adds up, by whole warps, the moments that the threads of a tile of WIDTH columns have left at
// `place(row, group)`. The rows are the up to COUNT of the tile from `first` to `end`.
template <int COUNT, int WIDTH, class Place>
__forceinline__ void gather_moments(const Args &a, Index top, Index edge, u32 first, u32 end,
                                    u32 thread, u32 threads, Place place) {
  constexpr int GROUPS = WIDTH / LANES, ROW_THREADS = COUNT > 64 ? 2 : 4;
  const u32 groups = N % WIDTH ? min(Index(WIDTH), N - edge) / LANES : GROUPS;
#pragma unroll 1
  for (u32 item = thread; item < (COUNT * ROW_THREADS + 31) / 32 * 32; item += threads) {
    const u32 row = first + item / ROW_THREADS, part = item % ROW_THREADS;
    float2 total = {};
    EACH (i, (GROUPS + ROW_THREADS - 1) / ROW_THREADS) {
      const u32 group = part + i * ROW_THREADS;
      const float2 own = row < end && group < groups ? *place(row, group) : float2{};
      total.x += own.x, total.y += own.y;
    }
    total = combine_moments<ROW_THREADS>(total);
    if (row < end && !part) store_moments<WIDTH>(a, top + row, edge, total);
  }
}
#endif
