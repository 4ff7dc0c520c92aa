// What the attention kernels share: operands, masks, the running softmax and the merging of sums.
//
// A warp works on 16 queries. As in a tensor core's result, a thread holds rows `quad` and
// `quad + 8` (the halves), and of each block of 8 keys those at `2 * part` and the next:
// element [block][2 * half + c].
#pragma once
#include "await.cuh"
#include "mma.cuh"

constexpr int PIECE = 16 / sizeof(T);  // elements that move in one access
constexpr float LOG2E = 1.44269504f;

// A view of memory has addresses. Anything else is computed as it is read.
#define OPERAND(Name, NAME, reader)                                                            \
  struct Name {                                                                                \
    static constexpr int SIZE = NAME##_SIZE, LANES = NAME##_LANES;                             \
    static constexpr bool IS_VIEW = NAME##_IS_VIEW;                                            \
    static __forceinline__ const T *row(const Args &a, Index batch, Index token, Index head) { \
      return NAME + (NAME##_OFFSET + batch * NAME##_STRIDE_0 + head * NAME##_STRIDE_2 +        \
                     token * NAME##_STRIDE_1);                                                 \
    }                                                                                          \
    static __forceinline__ Index stride(const Args &a) { return NAME##_STRIDE_1; }             \
    static __forceinline__ void read(const Args &a, Index batch, Index token, Index head,      \
                                     Index group, float (&out)[LANES]) {                       \
      reader(a, batch, token, head, group, out);                                               \
    }                                                                                          \
  }
OPERAND(Query, QUERY, read_QUERY);
OPERAND(Key, KEY, read_KEY);
OPERAND(Value, VALUE, read_VALUE);

// Elements past the end of the head are zeros, as is all unless `is_wanted`. The load is volatile
// so that it is not moved down to its first use.
template <class Operand>
__forceinline__ uint4 load_piece(const Args &a, Index batch, Index token, Index head, int piece,
                                 bool is_wanted) {
  constexpr int LANES = Operand::LANES;
  if constexpr (Operand::IS_VIEW) {
    uint4 v = {};
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0,%1,%2,%3}, [%4];}"
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
                 : "l"(Operand::row(a, batch, token, head) + piece * PIECE),
                   "r"(u32(is_wanted && piece * PIECE < Operand::SIZE)));
    return v;
  }
  Lanes<T, PIECE> elements = {};
  EACH (i, PIECE / LANES) {
    const int group = piece * (PIECE / LANES) + i;
    if (!is_wanted || group * LANES >= Operand::SIZE) continue;
    float read[LANES];
    Operand::read(a, batch, token, head, group, read);
    EACH (lane, LANES) elements.lanes[i * LANES + lane] = convert<T>(read[lane]);
  }
  return bit_cast<uint4>(elements);
}

__forceinline__ u32 pack(float low, float high) {
  u32 pair = 0;
  if constexpr (same_type<T, f16>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  if constexpr (same_type<T, bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Two blocks of weights as the left operand of a half-precision product.
__forceinline__ void pack_weights(u32 (&out)[4], const float (&first)[4], const float (&next)[4]) {
  EACH (half, 2) {
    out[half] = pack(first[2 * half], first[2 * half + 1]);
    out[2 + half] = pack(next[2 * half], next[2 * half + 1]);
  }
}

// How many keys, from the first on, a query may see.
__forceinline__ Index keys_seen(const Args &a, Index query) {
  const Index later = QUERIES - 1 - min(query, QUERIES - 1);
  return CAUSAL ? KEYS - min(later, KEYS) : KEYS;
}

// The ROWS queries of a block, and the two of them that a thread holds.
template <int ROWS>
struct Place {
  Index batch, head, key_head, top, rows[2];

  __forceinline__ Place(const Args &a, int query_warp) {
    const u32 tiles = (QUERIES + ROWS - 1) / ROWS, tile = blockIdx.x % tiles;
    batch = blockIdx.x / tiles / HEADS;
    head = blockIdx.x / tiles % HEADS;
    key_head = head / GROUP;
    top = (CAUSAL ? tiles - 1 - tile : tile) * ROWS;  // the longest work starts first
    EACH (half, 2)
      rows[half] = min(top + 16 * query_warp + threadIdx.x % 32 / 4 + 8 * half, QUERIES - 1);
  }
};

// ---- Masks. With one, scores are scaled as it is applied; without, only in their exponents.

#define EXPONENT_UNIT (MASKED ? LOG2E : SCALE * LOG2E)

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
          read_mask(a, at.batch, at.head, at.rows[half], group, mask);
          read_keep(a, at.batch, at.head, at.rows[half], group, keep);
          EACH (c, MASK_LANES) added[j][half][i + c] = mask[c], kept[j][half][i + c] = keep[c];
        }
  }

  __forceinline__ void apply(const Args &a, float (&scores)[BLOCKS][4]) const {
    EACH (j, BLOCKS)
      EACH (i, 4)
        scores[j][i] =
            fmaf(kept[j][i / 2][i % 2] ? scores[j][i] : 0, SCALE, added[j][i / 2][i % 2]);
  }
};

// Hides the keys past the end, and those past the diagonal.
template <int BLOCKS, int ROWS>
__forceinline__ void hide_unseen(const Args &a, const Place<ROWS> &at, Index first,
                                 float (&scores)[BLOCKS][4]) {
  if (first + 8 * BLOCKS <= keys_seen(a, at.top)) return;
  EACH (half, 2) {
    const int seen = int(keys_seen(a, at.rows[half]) - first) - int(threadIdx.x % 4 * 2);
    EACH (j, BLOCKS)
      EACH (c, 2)
        if (8 * j + c >= seen) scores[j][2 * half + c] = -INFINITY;
  }
}

// ---- The running softmax

struct LargestOrNan {
  __forceinline__ float operator()(float x, float y) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
  }
};

__forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// While all that was seen is masked, weights are 0 and not NaN.
__forceinline__ float finite_base(float base) { return base == -INFINITY ? 0 : base; }

__forceinline__ float weight(const Args &a, float score, float base) {
  return power_of_two((score - finite_base(base)) * EXPONENT_UNIT);
}

// Weights are relative to a base: the largest score so far, or in half precision one that is up to
// 8 bits smaller, so that the sums are seldom scaled again.
template <int COLUMN_BLOCKS>
struct Sums {
  float base[2] = {-INFINITY, -INFINITY}, total[2] = {}, mixed[COLUMN_BLOCKS][4] = {};
  float factors[2];
  bool has_moved;

  // Turns scores into weights. `rescale` must follow before they are mixed in. With MAY_SKIP, if
  // all of the warp's weights would be zero, it only returns false.
  template <bool MAY_SKIP, bool IS_FIRST = false, int BLOCKS>
  __forceinline__ bool weigh(const Args &a, float (&scores)[BLOCKS][4]) {
    constexpr float SLACK = sizeof(T) == 2 ? 8 : 0, VANISHES = -150;
    const LargestOrNan larger;
    float largest[2], rise[2];
    EACH (half, 2) {
      float pair[2] = {scores[0][2 * half], scores[0][2 * half + 1]};
      EACH (j, BLOCKS - 1)
        EACH (c, 2) pair[c] = larger(pair[c], scores[j + 1][2 * half + c]);
      largest[half] = warp_combine<4>(larger(pair[0], pair[1]), larger);
      rise[half] = (largest[half] - base[half]) * EXPONENT_UNIT;
    }
    if (MAY_SKIP && MASKED && __all_sync(~0u, rise[0] < VANISHES && rise[1] < VANISHES))
      return false;
    has_moved = IS_FIRST || !__all_sync(~0u, rise[0] <= SLACK && rise[1] <= SLACK);
    EACH (half, 2) {
      const float moved = IS_FIRST    ? largest[half]
                          : has_moved ? larger(base[half], largest[half])
                                      : base[half];
      factors[half] = weight(a, base[half], moved);
      base[half] = moved;
      // Only the range of float16 keeps the rounding of this product harmless.
      constexpr bool IS_FUSED = !MASKED && same_type<T, f16>;
      const float shift = -finite_base(base[half]) * EXPONENT_UNIT;
      float pair[2] = {IS_FIRST ? -0.f : total[half] * factors[half], -0.f};
      EACH (j, BLOCKS)
        EACH (c, 2) {
          float &score = scores[j][2 * half + c];
          pair[c] += score = IS_FUSED ? power_of_two(fmaf(score, EXPONENT_UNIT, shift))
                                      : weight(a, score, base[half]);
        }
      total[half] = pair[0] + pair[1];
    }
    return true;
  }

  __forceinline__ void rescale() {
    if (!has_moved) return;
    EACH (n, COLUMN_BLOCKS)
      EACH (i, 4) mixed[n][i] *= factors[i / 2];
  }

  __forceinline__ float2 statistics(int half) const {
    return {base[half], warp_combine<4>(total[half], Sum())};
  }
};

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
                                    float &total, float (&mixed)[LANES]) {
  float base = -INFINITY;
  total = 0;
  EACH (e, LANES) mixed[e] = 0;
#pragma unroll 1
  for (Index key = 0; key < keys_seen(a, query); key++) {
    float score = 0, q[Key::LANES], k[Key::LANES], v[Value::LANES], mask[MASK_LANES];
    bool keep[MASK_LANES];
#pragma unroll 1
    for (int i = 0; i < Key::SIZE / Key::LANES; i++) {
      Query::read(a, at.batch, query, at.head, i, q);
      Key::read(a, at.batch, key, at.key_head, i, k);
      EACH (e, Key::LANES) score += q[e] * k[e];
    }
    read_mask(a, at.batch, at.head, query, key / MASK_LANES, mask);
    read_keep(a, at.batch, at.head, query, key / MASK_LANES, keep);
    Value::read(a, at.batch, key, at.key_head, group, v);
    EACH (c, MASK_LANES)
      if (MASKED && key % MASK_LANES == c) score = fmaf(keep[c] ? score : 0, SCALE, mask[c]);
    const float larger = fmaxf(base, score);
    const float earlier = weight(a, base, larger), own = weight(a, score, larger);
    base = larger;
    total = total * earlier + own;
    EACH (e, LANES) mixed[e] = mixed[e] * earlier + own * v[e];
  }
}

// Merges `parts` partial sums of each query, which `locate(part, row)` finds, and writes the
// result. `threads` threads share the work, and this is the one numbered `thread`.
template <int MOST_PARTS, int ROWS, class Locate>
__forceinline__ void write_results(const Args &a, const Place<ROWS> &at, int parts, u32 thread,
                                   u32 threads, Locate locate) {
  constexpr int LANES = RESULT_LANES, GROUPS = Value::SIZE / LANES;
  const u32 count = min(Index(ROWS), QUERIES - at.top) * GROUPS;
  for (u32 n = thread; n < count; n += threads) {
    const int row = n / GROUPS, group = n % GROUPS;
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
      if (__builtin_expect(has_nan, 0)) attend_plainly(a, at, at.top + row, group, total, mixed);
    }
    const bool is_zero = ZERO_NAN_ROWS ? !(total > 0) : ZERO_MASKED_ROWS && total == 0;
    const float inverse = __fdividef(1, total);
    EACH (e, LANES) mixed[e] = is_zero ? 0 : mixed[e] * inverse;
    write(a, at.batch, at.top + row, at.head, group, mixed);
  }
}
