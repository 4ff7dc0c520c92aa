// Where the attention kernels find their operands, and how they bring them into shared memory. They
// count the PACK heads that share a key head as further queries of it.
#pragma once
#include "await.cuh"
#include "mma.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int PIECE = 16 / sizeof(T);  // elements that move in one access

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

// For what may be read before `await_inputs`, and yet is no constant.
__forceinline__ void forget_cached_lines() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

// The ROWS queries of a block, and the two of them that a thread holds.
template <int ROWS>
struct Place {
  Index batch, head, key_head, top, rows[2];
  Index position, length;  // in a cache: of the first query, and of all that is filled

  static __forceinline__ u32 tile_count(const Args &a) { return (QUERIES + ROWS - 1) / ROWS; }

  // There are `blocks` blocks along x for each head. The longest work starts first.
  __forceinline__ Place(const Args &a, u32 blocks, int query_warp) {
    batch = blockIdx.x / blocks / HEADS;
    head = CAUSAL ? blockIdx.x % HEADS : blockIdx.x / blocks % HEADS;
    key_head = head / GROUP;
    take_tile(a, CAUSAL ? tile_count(a) - 1 - blockIdx.x / HEADS % blocks : blockIdx.x % blocks,
              query_warp);
#if CACHED
    QUERIES_ARE_EARLY ? forget_cached_lines() : await_inputs();
    position = POSITIONS[batch], length = LENGTHS[batch];
#endif
  }

  __forceinline__ void take_tile(const Args &a, Index tile, int query_warp) {
    top = tile * ROWS;
    EACH (half, 2)
      rows[half] = min(top + 16 * query_warp + threadIdx.x % 32 / 4 + 8 * half, QUERIES - 1);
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
