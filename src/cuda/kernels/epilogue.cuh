// The end of a product's tile, whose sums lie in shared memory. A thread takes LANES columns of
// some rows through the bias and the epilogue `write`, which gets RESULTS elements.
#pragma once
#include "folded.cuh"

using Total = Accumulator<T>;

// What is the same in all rows.
struct Columns {
  Lanes<Total, LANES> bias;
#if FOLDS
  Lanes<float, LANES> spread, gain;  // what a row's shift is multiplied by; of the next norm
#endif

  // Past the last column it does not read.
  static __forceinline__ Columns read(const Args &a, Index group, bool exists) {
    Columns own = {};
    EACH (e, LANES) own.bias.lanes[e] = Total(-0.f);  // the sum with which costs nothing
    if (!exists) return own;
    read_bias(a, group, own.bias.lanes);
#if NORMED_INPUT || NORMED_ADDEND
    float shift[LANES];
    read_spread(a, group, own.spread.lanes), read_shift(a, group, shift);
    EACH (e, LANES) own.bias.lanes[e] += shift[e];
#endif
#if MEASURES
    read_gain(a, group, own.gain.lanes);
    EACH (e, LANES) own.gain.lanes[e] *= GAIN_FACTOR;
#endif
    return own;
  }
};

// What `write_store` takes, for sums that have their bias.
__forceinline__ auto finished(const Args &a, Index row, Index group, const Kept &kept,
                              Total (&sums)[RESULTS], const Columns &columns,
                              const Statistic *statistic) {
#if SUMMED
  const auto addend = bit_cast<Lanes<T, LANES>>(kept);
  EACH (e, LANES) {
    const float x = widen(addend.lanes[e]);
    sums[e] =
        NORMED_ADDEND ? add_normed(sums[e], x, columns.spread.lanes[e], *statistic) : sums[e] + x;
  }
  return summed(sums, columns.gain.lanes);
#else
  return write_value(a, row, group, kept, sums);
#endif
}

// The thread has up to COUNT rows of the tile: every `stride`-th from `first`, below `end`. It
// computes BATCH of them before it stores any, so that their loads overlap. For that they take no
// branch: a row past the end repeats the first of its batch.
template <int COUNT, int BATCH = COUNT <= 6                    ? COUNT
                                 : COUNT % 4 && COUNT % 3 == 0 ? 3
                                                               : 4>
struct Rows {
  Index top, group;
  u32 first, stride, end;
  Kept kept[BATCH];

  __forceinline__ u32 row(u32 from, int i) const {
    return from + i * stride < end ? from + i * stride : from;
  }

  __forceinline__ void load(const Args &a, u32 from) {
    EACH (i, BATCH) write_early(a, top + row(from, i), group, kept[i]);
  }

  // Loads for the first batch, which need not wait for the sums.
  __forceinline__ void begin(const Args &a) {
    if (first < end) load(a, first);
  }

  // `add_up(rows, sums)` gives the products of a batch, with their bias. If the kernel MEASURES,
  // the moments of each row are left at `place(row)`.
  template <bool HAS_BEGUN, class AddUp, class Place>
  __forceinline__ void finish(const Args &a, const Columns &columns, const Statistic *statistics,
                              AddUp add_up, Place place) {
#pragma unroll 1
    for (u32 from = first; from < end; from += BATCH * stride) {
      u32 rows[BATCH];
      Total sums[BATCH][RESULTS];
      decltype(finished(a, 0, 0, kept[0], sums[0], columns, statistics)) results[BATCH];
      EACH (i, BATCH) rows[i] = row(from, i);
      if (!HAS_BEGUN) load(a, from);
      add_up(rows, sums);
      EACH (i, BATCH)
        results[i] =
            finished(a, top + rows[i], group, kept[i], sums[i], columns, statistics + rows[i]);
      if (HAS_BEGUN && COUNT > BATCH && from + BATCH * stride < end) load(a, from + BATCH * stride);
      EACH (i, BATCH) {
        if (from + i * stride >= end) continue;
        write_store(a, top + rows[i], group, results[i]);
#if MEASURES
        *place(rows[i]) = results[i].moments;
#endif
      }
      if (COUNT <= BATCH) break;
    }
  }
};
