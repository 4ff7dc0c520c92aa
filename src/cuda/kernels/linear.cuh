// What the kernels of linear layers share: INPUT [M, K] of type T times WEIGHT [N, K] of type W
// transposed, plus a bias, through the epilogue `write`.
#pragma once
#include "mma.cuh"

using Total = Accumulator<T>;

// An infinite or huge operand can falsely make an exact sum NaN, which is then computed plainly.
__noinline__ float mended(float sum, const T *input, const W *weight, Index depth) {
  if (sum == sum) return sum;
  sum = 0;
  for (Index k = 0; k < depth && sum == sum; k++) sum += widen(input[k]) * widen(weight[k]);
  return sum;
}

__forceinline__ void add_lanes(Total (&sums)[LANES], const Total *place) {
  const auto part = load<LANES>(place, 0);
  EACH (i, LANES) sums[i] += part.lanes[i];
}

// Finishes LANES elements from `column` on in each of COUNT rising rows `row_of(i)`, as far as they
// are below `end`. `add_up(i, sums)` adds a row's products to sums that hold nothing.
// A few rows are computed before any is stored, so that the epilogue's loads overlap. For that
// they take no branch: a row past the end repeats the work of the first.
template <int COUNT, class RowOf, class AddUp>
__forceinline__ void finish_rows(const Args &a, Index end, Index column, const Total (&bias)[LANES],
                                 RowOf row_of, AddUp add_up) {
  constexpr int BATCH = COUNT <= 4 ? COUNT : COUNT % 4 && COUNT % 3 == 0 ? 3 : 4;
#pragma unroll 1
  for (int first = 0; first < COUNT && row_of(first) < end; first += BATCH) {
    Total sums[BATCH][LANES];
    Index rows[BATCH];
    bool is_inside[BATCH];
    EACH (i, BATCH) {
      is_inside[i] = first + i < COUNT && row_of(first + i) < end;
      const int taken = is_inside[i] ? first + i : first;
      rows[i] = row_of(taken);
      EACH (e, LANES) sums[i][e] = Total(-0.f);  // the sum with which costs nothing
      add_up(taken, sums[i]);
    }
    if constexpr (EXACT) {
      bool has_nan = false;
      EACH (i, BATCH)
        EACH (e, LANES) has_nan |= sums[i][e] != sums[i][e];
      if (has_nan)
        EACH (i, BATCH)
          EACH (e, LANES)
            sums[i][e] = mended(sums[i][e], INPUT + rows[i] * K, WEIGHT + (column + e) * K, K);
    }
    decltype(write_value(a, 0, 0, sums[0])) results[BATCH];
    EACH (i, BATCH) {
      EACH (e, LANES) sums[i][e] += bias[e];
      results[i] = write_value(a, rows[i], column / LANES, sums[i]);
    }
    EACH (i, BATCH)
      if (is_inside[i]) write_store(a, rows[i], column / LANES, results[i]);
  }
}
