// What the attention kernels share: masks, the running softmax and the merging of sums.
//
// A warp works on 16 queries. As in a tensor core's result, a thread holds rows `quad` and
// `quad + 8` (the halves), and of each block of 8 keys those at `2 * part` and the next:
// element [block][2 * half + c].
#pragma once
#include "attention_operands.cuh"
#include "powers.cuh"

// ---- Masks. With one, scores are scaled as it is applied; without, only in their exponents.

// A mask that is the same for all queries takes scores straight to powers of two.
#define MASK_UNIT (MASK_BY_KEY ? LOG2_E : 1)
#define EXPONENT_UNIT (MASKED ? LOG2_E / MASK_UNIT : SCALE * LOG2_E)

// Numbers that absorb any score only keep their order, as they might overflow.
__forceinline__ float in_mask_unit(float mask) {
  return MASK_BY_KEY ? fmaf(fminf(fmaxf(mask, -1e30f), 1e30f), LOG2_E - 1, mask) : mask;
}

// The mask for one group of keys, in MASK_UNIT.
__forceinline__ void read_added(const Args &a, Index batch, Index head, Index query, Index group,
                                float (&out)[MASK_LANES]) {
  read_mask(a, MASK_AT(batch, head, query, group), out);
  EACH (c, MASK_LANES) out[c] = in_mask_unit(out[c]);
}

// COUNT keys of a mask that is the same for all queries, on their way to shared memory.
template <int COUNT>
struct MaskPieces {
  static constexpr int GROUPS = MASKED && MASK_BY_KEY ? COUNT / MASK_LANES : 0;
  static constexpr int OWN = (GROUPS + THREADS - 1) / THREADS;
  Lanes<float, MASK_LANES> own[OWN + !OWN];
  Index first;

  template <int ROWS>
  __forceinline__ MaskPieces(const Args &a, const Place<ROWS> &at, Index first) : first(first) {
    EACH (i, OWN)
      read_mask(a, MASK_AT(at.batch, at.head, 0, min(group(i), KEYS / MASK_LANES - 1)),
                own[i].lanes);
  }

  __forceinline__ Index group(int i) const {
    return first / MASK_LANES + i * THREADS + threadIdx.x;
  }

  __forceinline__ void put(const Args &a, float *to) {
    EACH (i, OWN) {
      for (float &x : own[i].lanes) x = group(i) < KEYS / MASK_LANES ? in_mask_unit(x) : -INFINITY;
      if (i * THREADS + threadIdx.x < GROUPS) store(to, i * THREADS + threadIdx.x, own[i]);
    }
  }
};

__forceinline__ float masked(const Args &a, float score, bool is_kept, float added) {
  return fmaf(is_kept && !REPLACES(added) ? score : 0, SCALE * MASK_UNIT, added);
}

template <int BLOCKS>
struct Masks {
  float added[BLOCKS][2][2];
  bool kept[BLOCKS][2][2];

  template <int ROWS>
  __forceinline__ void read(const Args &a, const Place<ROWS> &at, Index first) {
    EACH (j, BLOCKS)
      EACH (half, 2)
        EACH (i, 2 / MASK_LANES) {
          const Index key = first + 8 * j + threadIdx.x % 4 * 2 + i;
          const Index group = min(key / MASK_LANES, KEYS / MASK_LANES - 1);
          float mask[MASK_LANES];
          bool keep[MASK_LANES];
          read_added(a, at.batch, at.head, at.rows[half], group, mask);
          read_keep(a, KEEP_AT(at.batch, at.head, at.rows[half], group), keep);
          EACH (c, MASK_LANES) added[j][half][i + c] = mask[c], kept[j][half][i + c] = keep[c];
        }
  }

  // One number for each key, in shared memory.
  __forceinline__ void take(const float *by_key) {
    EACH (j, BLOCKS) {
      const Lanes<float, 2> pair = load<2>(by_key, 4 * j + threadIdx.x % 4);
      EACH (i, 4) added[j][i / 2][i % 2] = pair.lanes[i % 2], kept[j][i / 2][i % 2] = true;
    }
  }

  __forceinline__ void apply(const Args &a, float (&scores)[BLOCKS][4]) const {
    EACH (j, BLOCKS)
      EACH (i, 4)
        scores[j][i] = masked(a, scores[j][i], kept[j][i / 2][i % 2], added[j][i / 2][i % 2]);
  }
};

// A score before its scaling, within the soft cap.
__forceinline__ float capped(const Args &a, float score) {
#if defined(SOFTCAP)
  const float x = score * (SCALE / SOFTCAP);
  return SOFTCAP / SCALE * (sizeof(T) == 4 ? tanhf(x) : 1 - __fdividef(2, __expf(2 * x) + 1));
#else
  return score;
#endif
}

// Caps the scores, and hides the keys past the end, past the diagonal and before the window.
template <int BLOCKS, int ROWS>
__forceinline__ void confine(const Args &a, const Place<ROWS> &at, Index first,
                             float (&scores)[BLOCKS][4]) {
  EACH (i, 4 * BLOCKS) scores[i / 4][i % 4] = capped(a, scores[i / 4][i % 4]);
  if (first + 8 * BLOCKS <= at.end_seen(a, at.top) && first >= at.first_seen(a, at.top + ROWS - 1))
    return;
  EACH (half, 2) {
    const Index own = first + threadIdx.x % 4 * 2;
    const int from = at.first_seen(a, at.rows[half]) - own,
              to = at.end_seen(a, at.rows[half]) - own;
    EACH (j, BLOCKS)
      EACH (c, 2)
        if (8 * j + c >= to || (HAS_WINDOW && 8 * j + c < from))
          scores[j][2 * half + c] = -INFINITY;
  }
}

// ---- The running softmax

struct LargestOrNan {
  __forceinline__ float operator()(float x, float y) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
  }
};

__forceinline__ float weight(const Args &a, float score, float base) {
  return power_of_two((score - base_of(base)) * EXPONENT_UNIT);
}

// Weights are relative to a base: the largest score so far, or in half precision one that is up to
// 8 bits smaller, so that the sums are seldom scaled again.
template <int COLUMN_BLOCKS>
struct Sums {
  // The last block holds the totals. In half precision they are the product of the rounded weights
  // with ones, so that the errors of rounding largely cancel.
  float base[2] = {-INFINITY, -INFINITY}, mixed[COLUMN_BLOCKS + 1][4] = {};
  float factors[2], shifts[2] = {};
  bool has_moved;

  __forceinline__ float (&totals())[4] { return mixed[COLUMN_BLOCKS]; }

  __forceinline__ float total(int half) const {
    const float *const own = mixed[COLUMN_BLOCKS] + 2 * half;
    return sizeof(T) == 2 ? own[0] : warp_combine<4>(own[0] + own[1], Sum());
  }

  // Turns scores into weights. `rescale` must follow before they are mixed in. With MAY_SKIP, if
  // all of the warp's weights would be zero, it only returns false.
  template <bool MAY_SKIP, bool IS_FIRST = false, int BLOCKS>
  __forceinline__ bool weigh(const Args &a, float (&scores)[BLOCKS][4]) {
    constexpr float SLACK = sizeof(T) == 2 ? 8 : 0, VANISHES = -150;
    // Only the range of float16 keeps the rounding of the shift harmless.
    constexpr bool IS_FUSED = !MASKED && same_type<T, f16>;
    const float unit = IS_FUSED ? EXPONENT_UNIT : 1;
    const LargestOrNan larger;
    float largest[2], rise[2];
    EACH (half, 2) {
      float pair[2] = {scores[0][2 * half], scores[0][2 * half + 1]};
      EACH (j, BLOCKS - 1)
        EACH (c, 2) pair[c] = larger(pair[c], scores[j + 1][2 * half + c]);
      largest[half] = larger(pair[0], pair[1]);
      rise[half] = (largest[half] - base[half]) * EXPONENT_UNIT;
    }
    has_moved = IS_FIRST || !__all_sync(~0u, rise[0] <= SLACK && rise[1] <= SLACK);
    if (MAY_SKIP && MASKED && __all_sync(~0u, rise[0] < VANISHES && rise[1] < VANISHES))
      return false;
    if (has_moved) {
      EACH (half, 2) {
        const float top = warp_combine<4>(largest[half], larger);
        const float moved = IS_FIRST ? top : larger(base[half], top);
        factors[half] = weight(a, base[half], moved);
        base[half] = moved, shifts[half] = -base_of(moved) * unit;
      }
    }
    EACH (i, 4 * BLOCKS) {
      float &score = scores[i / 4][i % 4];
      score = fmaf(score, unit, shifts[i / 2 % 2]);
      score = power_of_two(IS_FUSED ? score : score * EXPONENT_UNIT);
    }
    return true;
  }

  __forceinline__ void rescale() {
    if (!has_moved) return;
    EACH (n, COLUMN_BLOCKS + 1)
      EACH (i, 4) mixed[n][i] *= factors[i / 2];
  }

  // To the warp's 16 rows of `Partial`. The columns of floats are in the order of mix_floats.
  template <class Row>
  __forceinline__ void save(Row *rows) const {
    const int quad = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
    EACH (half, 2) {
      Row &own = rows[quad + 8 * half];
      const int i = 2 * half;
      const float2 statistics = {base[half], total(half)};
      if (!part) own.statistics = statistics;
      if constexpr (sizeof(T) == 4) {
        EACH (chunk, COLUMN_BLOCKS / 4)
          EACH (c, 2) {
            Lanes<float, 4> piece;
            EACH (e, 4) piece.lanes[e] = mixed[4 * chunk + e][i + c];
            store(own.mixed, 8 * chunk + 2 * part + c, piece);
          }
      } else {
        EACH (n, COLUMN_BLOCKS) store<2>(own.mixed, 4 * n + part, {{mixed[n][i], mixed[n][i + 1]}});
      }
    }
  }
};

constexpr u32 ONES = same_type<T, f16> ? 0x3c003c00 : 0x3f803f80;

// Two blocks of weights as the left operand of a half-precision product.
__forceinline__ void round_weights(u32 (&out)[4], const float (*weights)[4]) {
  EACH (i, 4) out[i] = pack_pair<T>(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
}

// ---- Results

// What some of the keys come to for one query, in shared memory. The padding spreads the banks.
template <int COLUMNS, int PADDING>
struct alignas(16) Partial {
  float mixed[COLUMNS];
  float2 statistics;  // base and total
  float padding[PADDING - 2];
};

// Splitting an infinity in two makes NaN, so such results are computed again, plainly.
template <int ROWS, int LANES>
__forceinline__ void attend_plainly(const Args &a, const Place<ROWS> &at, Index query, int group,
                                    float &base, float &total, float (&mixed)[LANES]) {
  base = -INFINITY, total = 0;
  EACH (e, LANES) mixed[e] = 0;
#pragma unroll 1
  for (Index key = at.first_seen(a, query); key < at.end_seen(a, query); key++) {
    float score = 0, q[Key::LANES], k[Key::LANES], v[Value::LANES], mask[MASK_LANES];
    bool keep[MASK_LANES];
#pragma unroll 1
    for (int i = 0; i < Key::SIZE / Key::LANES; i++) {
      Query::read(a, at.batch, query, at.head, i, q);
      Key::read(a, at.batch, key, at.key_head, i, k);
      EACH (e, Key::LANES) score += q[e] * k[e];
    }
    read_added(a, at.batch, at.head, query, key / MASK_LANES, mask);
    read_keep(a, KEEP_AT(at.batch, at.head, query, key / MASK_LANES), keep);
    Value::read(a, at.batch, key, at.key_head, group, v);
    EACH (c, MASK_LANES)
      if (MASKED && key % MASK_LANES == c) score = masked(a, score, keep[c], mask[c]);
    score = capped(a, score);
    const float larger = fmaxf(base, score);
    const float earlier = weight(a, base, larger), own = weight(a, score, larger);
    base = larger;
    total = total * earlier + own;
    EACH (e, LANES) mixed[e] = mixed[e] * earlier + own * v[e];
  }
}

// What turns the sums of a query into its results.
struct Divisor {
  float inverse;
  bool is_zero;

  __forceinline__ Divisor(const Args &a, Index head, float base, float total) {
#if defined(SINKS)
    total += power_of_two(widen(SINKS[head]) * LOG2_E - base_of(base) * EXPONENT_UNIT);
#endif
    is_zero = ZERO_NAN_ROWS ? !(total > 0) : ZERO_MASKED_ROWS && total == 0;
    inverse = __fdividef(1, total);
  }
};

// Merges `parts` partial sums of each query, which `locate(part, row)` finds, and writes the
// result. `blocks` blocks share the work, and this is the one numbered `block`.
template <int MOST_PARTS, int ROWS, class Locate>
__forceinline__ void write_results(const Args &a, const Place<ROWS> &at, int parts, u32 block,
                                   u32 blocks, Locate locate) {
  constexpr int LANES = RESULT_LANES, GROUPS = Value::SIZE / LANES;
  constexpr int TOGETHER = sizeof(T) == 4 ? 1 : MOST_PARTS == 1 ? 4 : 2;
#pragma unroll TOGETHER
  for (u32 first = block * THREADS; first < ROWS * GROUPS; first += blocks * THREADS) {
    const u32 n = first + threadIdx.x, row = min(n / GROUPS, ROWS - 1), group = n % GROUPS;
    const bool exists =
        (ROWS * GROUPS % THREADS == 0 || n < ROWS * GROUPS) && at.top + row < QUERIES;
    float2 statistics[MOST_PARTS];
    Lanes<float, LANES> sums[MOST_PARTS];
    EACH (p, MOST_PARTS) {
      statistics[p] = p < parts ? locate(p, row)->statistics : float2{-INFINITY, 0};
      sums[p] = p < parts ? load<LANES>(locate(p, row)->mixed, group) : Lanes<float, LANES>{};
    }
    float base = statistics[0].x, total = -0.f, mixed[LANES];
    EACH (p, MOST_PARTS) base = fmaxf(base, statistics[p].x);
    EACH (e, LANES) mixed[e] = -0.f;
    EACH (p, MOST_PARTS) {
      const float factor = MOST_PARTS > 1 ? weight(a, statistics[p].x, base) : 1;
      total += factor * statistics[p].y;
      EACH (e, LANES) mixed[e] += factor * sums[p].lanes[e];
    }
    if constexpr (sizeof(T) == 4) {
      bool has_nan = false;
      EACH (e, LANES) has_nan |= mixed[e] != mixed[e];
      if (__builtin_expect(has_nan && exists, 0))
        attend_plainly(a, at, at.top + row, group, base, total, mixed);
    }
    const auto [batch, query, head] = locate_query(a, at.batch, at.top + row, at.head);
    const Divisor divisor(a, head, base, total);
    EACH (e, LANES) mixed[e] = divisor.is_zero ? 0 : mixed[e] * divisor.inverse;
    if (exists) write(a, batch, query, head, group, mixed);
  }
}
