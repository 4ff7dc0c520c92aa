// Attention over parts of the keys, put together. A Part is four neighbouring results of one query.
#pragma once
#include "powers.cuh"

constexpr int ROW_PARTS = SIZE / 4;

struct alignas(16) Part {
  float sums[4];     // of values times weights
  float top, total;  // the largest score, as a power of two, and the sum of the weights
};

template <int COUNT, class Get>
__forceinline__ Part merge(Get get) {
  Part parts[COUNT], all = {{}, -INFINITY};
  EACH (i, COUNT) parts[i] = get(i), all.top = fmaxf(all.top, parts[i].top);
  EACH (i, COUNT) {
    const float share = power_of_two(parts[i].top - base_of(all.top));
    all.total += share * parts[i].total;
    EACH (e, 4) all.sums[e] += share * parts[i].sums[e];
  }
  return all;
}

// `row` counts the heads of all queries.
__forceinline__ void write_part(const Args &a, Part part, Index row, u32 place) {
#if HAS_SINKS
  float sink[1];
  read_sink(a, row % HEADS, sink);
  part = merge<2>([&](int i) { return i ? Part{{}, sink[0] * LOG2_E, 1} : part; });
#endif
  const float inverse = part.total == 0 ? 0 : __fdividef(1, part.total);
  Lanes<T, 4> result;
  EACH (e, 4) result.lanes[e] = convert<T>(part.sums[e] * inverse);
  store(OUTPUT, row * ROW_PARTS + place, result);
}
