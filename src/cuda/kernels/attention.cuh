// What the attention kernels share: operands, masks, the running softmax and the merging of sums.
//
// A warp works on 16 queries. As in a tensor core's result, a thread holds rows `quad` and
// `quad + 8` (the halves), and of each block of 8 keys those at `2 * part` and the next:
// element [block][2 * half + c].
#pragma once
#include "await.cuh"
#include "mma.cuh"
#include "powers.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int PIECE = 16 / sizeof(T);  // elements that move in one access

// ---- Operands. The kernels count the PACK heads that share a key head as further queries of it.

struct Coordinates {
  Index i0, i1, i2;
};

__forceinline__ Coordinates locate_query(const Args &a, Index batch, Index query, Index head) {
  return {batch, query / PACK, head * PACK + query % PACK};
}

__forceinline__ Coordinates locate_key(const Args &a, Index batch, Index key, Index head) {
#if defined(TABLE)
  return {Index(TABLE[batch * TABLE_WIDTH + key / PAGE]), key % PAGE, head};
#else
  return CACHED ? Coordinates{batch, head, key} : Coordinates{batch, key, head};
#endif
}

// A view of memory has strides, and perhaps aligned pieces. Anything else is computed as it is
// read. With IS_EVEN, one stride leads from each token to the next.
#define OPERAND(Name, NAME, locate)                                                                \
  struct Name {                                                                                    \
    static constexpr int SIZE = NAME##_SIZE, LANES = NAME##_LANES;                                 \
    static constexpr bool HAS_PIECES = NAME##_HAS_PIECES, IS_EVEN = NAME##_IS_EVEN;                \
    static __forceinline__ const T *row(const Args &a, Index batch, Index token, Index head) {     \
      const auto [i0, i1, i2] = locate(a, batch, token, head);                                     \
      return NAME +                                                                                \
             (NAME##_OFFSET + i0 * NAME##_STRIDE_0 + i2 * NAME##_STRIDE_2 + i1 * NAME##_STRIDE_1); \
    }                                                                                              \
    static __forceinline__ Index stride(const Args &a) { return NAME##_TOKEN_STRIDE; }             \
    static __forceinline__ void read(const Args &a, Index batch, Index token, Index head,          \
                                     Index group, float (&out)[LANES]) {                           \
      const auto [i0, i1, i2] = locate(a, batch, token, head);                                     \
      EACH (i, LANES)                                                                              \
        out[i] = NAME##_IS_STRIDED                                                                 \
                     ? widen(row(a, batch, token, head)[(group * LANES + i) * NAME##_STRIDE_3])    \
                     : 0;                                                                          \
      NAME##_COMPUTE(a, i0, i1, i2, group, out);                                                   \
    }                                                                                              \
  }
OPERAND(Query, QUERY, locate_query);
OPERAND(Key, KEY, locate_key);
OPERAND(Value, VALUE, locate_key);

template <class E>
__forceinline__ E *in_shared(u32 address) {
  return static_cast<E *>(__cvta_shared_to_generic(address));
}

// COUNT rows in shared memory, as panels of 64 or 128 bytes, swizzled as the tensor cores expect.
template <class Operand, int COUNT>
struct Tile {
  static constexpr int PIECES = (Operand::SIZE * sizeof(T) + 63) / 64 * 4;
  static constexpr int BYTES = COUNT * PIECES * 16;
  static constexpr int PANEL = PIECES % 8 ? 64 : 128, PANEL_PIECES = PANEL / 16;
  u32 start;

  // Of row `top` + `row`, where `top` is a multiple of 8.
  __forceinline__ u32 address(u32 top, u32 row, u32 piece) const {
    const u32 plain = row * PANEL + piece % PANEL_PIECES * 16;
    return start + (piece / PANEL_PIECES * COUNT + top) * PANEL +
           (plain ^ (plain >> 3 & (PANEL - 16)));
  }

  // Tokens from `end` on are zeros, as are elements past the end of the head.
  __forceinline__ void fill(const Args &a, Index batch, Index head, Index first, Index end) const {
    constexpr int STEP = THREADS / PANEL_PIECES;
    static_assert(STEP % 8 == 0);
    const u32 row = threadIdx.x / PANEL_PIECES, column = threadIdx.x % PANEL_PIECES;
    const T *const start = Operand::row(a, batch, Operand::IS_EVEN ? first + row : 0, head);
    EACH (i, (COUNT + STEP - 1) / STEP) {
      if (COUNT % STEP && row + i * STEP >= COUNT) return;
      const Index token = first + row + i * STEP;
      const T *const from = Operand::IS_EVEN
                                ? start + i * STEP * u64(Operand::stride(a))
                                : Operand::row(a, batch, token < end ? token : 0, head);
      EACH (panel, PIECES / PANEL_PIECES) {
        const u32 piece = panel * PANEL_PIECES + column;
        const u32 to = address(panel * COUNT + i * STEP, row, column);
        const bool is_inside = token < end && piece * PIECE < Operand::SIZE;
        if constexpr (Operand::HAS_PIECES) {
          copy_async(to, from + column * PIECE + panel * PANEL_PIECES * PIECE, is_inside);
        } else {
          store(in_shared<T>(to), 0, gather(a, batch, token, head, piece, is_inside));
        }
      }
    }
  }

  // It has no branch, so that all its loads are under way together.
  static __forceinline__ Lanes<T, PIECE> gather(const Args &a, Index batch, Index token, Index head,
                                                int piece, bool is_inside) {
    constexpr int LANES = Operand::LANES;
    Lanes<T, PIECE> elements;
    EACH (i, PIECE / LANES) {
      const int group = piece * (PIECE / LANES) + i;
      const bool exists = is_inside && group * LANES < Operand::SIZE;
      float read[LANES];
      Operand::read(a, batch, is_inside ? token : 0, head, exists ? group : 0, read);
      EACH (lane, LANES) elements.lanes[i * LANES + lane] = convert<T>(exists ? read[lane] : 0);
    }
    return elements;
  }
};

// The ROWS queries of a block, and the two of them that a thread holds.
template <int ROWS>
struct Place {
  Index batch, head, key_head, top, rows[2];
  Index position, length;  // in a cache: of the first query, and of all that is filled

  __forceinline__ Place(const Args &a, int query_warp) {
    const u32 tiles = (QUERIES + ROWS - 1) / ROWS;
    batch = blockIdx.x / tiles / HEADS;
    // The longest work starts first.
    head = CAUSAL ? blockIdx.x % HEADS : blockIdx.x / tiles % HEADS;
    top = (CAUSAL ? tiles - 1 - blockIdx.x / HEADS % tiles : blockIdx.x % tiles) * ROWS;
    key_head = head / GROUP;
    EACH (half, 2)
      rows[half] = min(top + 16 * query_warp + threadIdx.x % 32 / 4 + 8 * half, QUERIES - 1);
#if CACHED
    await_inputs();
    position = POSITIONS[batch], length = LENGTHS[batch];
#endif
  }

  // Whether nobody wants the results.
  __forceinline__ bool is_padding(const Args &a) const {
    return CACHED && !Key::IS_EVEN && position + top / PACK >= length;
  }

  // A query sees the keys from `first_seen` to below `end_seen`.
  __forceinline__ Index first_seen(const Args &a, Index query) const {
    if (!HAS_WINDOW) return 0;
    const Index end = position + query / PACK + 1;
    return end - min(end, WINDOW);
  }

  __forceinline__ Index end_seen(const Args &a, Index query) const {
    query = min(query, QUERIES - 1);
    if (CACHED) return CAUSAL ? min(position + query / PACK + 1, length) : length;
    return CAUSAL ? KEYS - min((QUERIES - 1 - query) / PACK, KEYS) : KEYS;
  }
};

// ---- Masks. With one, scores are scaled as it is applied; without, only in their exponents.

// A mask that is the same for all queries takes scores straight to powers of two.
#define MASK_UNIT (MASK_BY_KEY ? LOG2_E : 1)
#define EXPONENT_UNIT (MASKED ? LOG2_E / MASK_UNIT : SCALE * LOG2_E)

// The mask for one group of keys, in MASK_UNIT. Numbers that absorb any score only keep their
// order, as they might overflow.
__forceinline__ void read_added(const Args &a, Index batch, Index head, Index query, Index group,
                                float (&out)[MASK_LANES]) {
  float mask[MASK_LANES];
  read_mask(a, MASK_AT(batch, head, query, group), mask);
  EACH (c, MASK_LANES)
    out[c] =
        MASK_BY_KEY ? fmaf(fminf(fmaxf(mask[c], -1e30f), 1e30f), LOG2_E - 1, mask[c]) : mask[c];
}

__forceinline__ float masked(const Args &a, float score, bool is_kept, float added) {
  return fmaf(is_kept ? score : 0, SCALE * MASK_UNIT, added);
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
  float base[2] = {-INFINITY, -INFINITY}, totals[4] = {}, mixed[COLUMN_BLOCKS][4] = {};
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
      const float shift = -base_of(base[half]) * EXPONENT_UNIT;
      EACH (j, BLOCKS)
        EACH (c, 2) {
          float &score = scores[j][2 * half + c];
          score = IS_FUSED ? power_of_two(fmaf(score, EXPONENT_UNIT, shift))
                           : weight(a, score, base[half]);
        }
    }
    return true;
  }

  __forceinline__ void rescale() {
    if (!has_moved) return;
    EACH (i, 4) {
      totals[i] *= factors[i / 2];
      EACH (n, COLUMN_BLOCKS) mixed[n][i] *= factors[i / 2];
    }
  }

  // Two blocks of weights as the left operand of a half-precision product. They are totalled as
  // rounded, by a product with ones, so that their errors largely cancel.
  __forceinline__ void round_weights(u32 (&out)[4], const float (&first)[4],
                                     const float (&next)[4]) {
    EACH (half, 2) {
      out[half] = pack_pair<T>(first[2 * half], first[2 * half + 1]);
      out[2 + half] = pack_pair<T>(next[2 * half], next[2 * half + 1]);
    }
    constexpr u32 ONES = same_type<T, f16> ? 0x3c003c00 : 0x3f803f80;
    mma<T>(totals, out, {ONES, ONES});
  }

  // To the warp's 16 rows of `Partial`. The columns of floats are in the order of mix_floats.
  template <class Row>
  __forceinline__ void save(Row *rows) const {
    const int quad = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
    EACH (half, 2) {
      Row &own = rows[quad + 8 * half];
      const int i = 2 * half;
      const float total =
          sizeof(T) == 2 ? totals[i] : warp_combine<4>(totals[i] + totals[i + 1], Sum());
      if (!part) own.statistics = {base[half], total};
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
#if defined(SINKS)
    total += power_of_two(widen(SINKS[head]) * LOG2_E - base_of(base) * EXPONENT_UNIT);
#endif
    const bool is_zero = ZERO_NAN_ROWS ? !(total > 0) : ZERO_MASKED_ROWS && total == 0;
    const float inverse = __fdividef(1, total);
    EACH (e, LANES) mixed[e] = is_zero ? 0 : mixed[e] * inverse;
    if (exists) write(a, batch, query, head, group, mixed);
  }
}
