// What the kernels of linear layers share: INPUT [M, K] of type T times WEIGHT [N, K] of type W
// transposed, plus a bias, through the epilogue `write`.
#pragma once
constexpr int RESULTS = LANES;
#include "epilogue.cuh"
#include "pairs.cuh"

// An infinite or huge operand can falsely make an exact sum NaN, which is then computed plainly.
__noinline__ float mended(float sum, const T *input, const W *weight, Index depth, float unit) {
  if (sum == sum) return sum;
  sum = 0;
  for (Index k = 0; k < depth && sum == sum; k++)
    sum += widen(input[k]) * weight_at(weight, k, unit);
  return sum;
}

__forceinline__ void add_lanes(Total (&sums)[LANES], const Total *place) {
  const auto part = load<LANES>(place, 0);
  EACH (i, LANES) sums[i] += part.lanes[i];
}

// With the rest of a normed input.
__forceinline__ void add_bias(Total (&sums)[LANES], const Columns &columns, const Statistic *row) {
#if NORMED_INPUT
  EACH (e, LANES)
    sums[e] = add_normed(columns.bias.lanes[e], sums[e], columns.spread.lanes[e], *row);
#else
  EACH (e, LANES) sums[e] += columns.bias.lanes[e];
#endif
}

// As Rows::finish, where `add_up(row, sums)` adds a row's products to sums that hold nothing.
template <bool HAS_BEGUN, int COUNT, int BATCH, class AddUp, class Place>
__forceinline__ void finish_rows(const Args &a, Rows<COUNT, BATCH> &own, const Columns &columns,
                                 const Statistic *statistics, AddUp add_up, Place place) {
  const auto add_batch = [&](const u32(&rows)[BATCH], Total(&sums)[BATCH][LANES]) {
    bool has_nan = false;
    EACH (i, BATCH) {
      EACH (e, LANES) sums[i][e] = Total(-0.f);
      add_up(rows[i], sums[i]);
      EACH (e, PAIRED * LANES) sums[i][e] = plain_sum(sums[i][e], PAIR_UNIT);
      EACH (e, LANES) has_nan |= sums[i][e] != sums[i][e];
    }
    if (EXACT && has_nan) {
      EACH (i, BATCH)
        EACH (e, LANES)
          sums[i][e] = mended(sums[i][e], INPUT + (own.top + rows[i]) * K,
                              WEIGHT + (own.group * LANES + e) * K, K, PAIR_UNIT);
    }
    EACH (i, BATCH) add_bias(sums[i], columns, statistics + rows[i]);
  };
  own.template finish<HAS_BEGUN>(a, columns, statistics, add_batch, place);
}
