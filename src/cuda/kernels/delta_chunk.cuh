// The gated delta rule in chunks of 64 tokens: what `delta_terms` leaves for `delta_chunks`, and
// the products of both. Those take float16 whatever the inputs' type, so everything is first scaled
// into its range by powers of two, which is exact.
//
// Write key_i = c_i k_i and query_i = d_i q_i, where k_i and q_i have lengths from 1 to 2. Let
// G_ij be the product of the gates after token j up to token i, and P_i that from the chunk's
// start. For a chunk that starts with state S, the updates, each times c_i, are
//
//   u = solver . (c_i beta_i value_i - c_i^2 beta_i P_i k_i . S)
//   solver = the inverse of I + [c_i^2 beta_i G_ij k_i . k_j for j < i]
//   output_i = scale d_i (P_i q_i . S + sum_j mixer_ij u_j),  mixer_ij = G_ij q_i . k_j
//   the next state = P_last S + sum_j G_last,j k_j u_j^T
#pragma once
#include "delta.cuh"
#include "hopper.cuh"

constexpr int CHUNK = 64, STEPS = CHUNK / 16, PANELS = (KEY_SIZE + 63) / 64;

// 64 rows of 64 halves, in pieces of 16 bytes that are placed by `swizzled`.
struct alignas(16) Square {
  u8 bytes[CHUNK * SWIZZLE_BYTES];

  template <class E = uint4>
  __forceinline__ E &at(int row, int piece, int index = 0) {
    return reinterpret_cast<E *>(bytes + swizzled(row, piece))[index];
  }
};

// A number for each token, in the order in which a warp holds the columns of a product.
struct Columns {
  Lanes<float, 4> groups[STEPS][4];

  __forceinline__ void set(int token, float x) {
    groups[token / 16][token % 8 / 2].lanes[token % 16 / 8 * 2 + token % 2] = x;
  }

  // A thread's share, by the places of its sums.
  struct Own {
    Lanes<float, 4> groups[STEPS];

    __forceinline__ float operator[](int i) const {
      return groups[i / 8].lanes[i / 4 % 2 * 2 + i % 2];
    }
  };

  __forceinline__ Own own() const {
    Own own;
    EACH (step, STEPS) own.groups[step] = groups[step][threadIdx.x % 4];
    return own;
  }
};

// Of a chunk and a key head.
struct Vectors {
  Square keys[PANELS], queries[PANELS];
};

// Of a chunk and a head.
struct Terms {
  Square mixer;
#if HAS_BETA
  Square solver;
#endif
  Columns of_value, of_recalled, so_far, to_end, of_output;
  float gate, most_of_value[2], padding;
};

static_assert(sizeof(Vectors) == VECTORS_BYTES && sizeof(Terms) == TERMS_BYTES);

__forceinline__ int exponent(float x) { return int(__float_as_uint(x) >> 23 & 255) - 127; }
__forceinline__ float power_of_two(int n) { return __int_as_float((n + 127) << 23); }

template <class E = f16>
__forceinline__ u32 pack(float low, float high) {
  u32 bits;
  if constexpr (same_type<E, f16>)
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  if constexpr (same_type<E, bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
}

template <class E = f16>
__forceinline__ uint4 pack_piece(const float (&x)[8], float factor = 1) {
  Lanes<u32, 4> pairs;
  EACH (i, 4) pairs.lanes[i] = pack<E>(x[2 * i] * factor, x[2 * i + 1] * factor);
  return bit_cast<uint4>(pairs);
}

// ---- Products of 64 x 64 by four warps, laid out as for `wgmma`. On Hopper they run in the
// background, from `start_product` until `await_products`.

using Sums = float[32];
using Rows = u32[STEPS][4];

template <class E = f16>
__forceinline__ void pack_rows(Rows &rows, const Sums &sums) {
  EACH (i, 16) rows[i / 4][i % 4] = pack<E>(sums[2 * i], sums[2 * i + 1]);
}

// A lane's address for the four matrices of 16 x 16 elements: first down, or else first across.
template <bool IS_DOWN>
__forceinline__ u32 block_address(const Square &square, int row_block, int column_block) {
  const int lane = threadIdx.x % 32, odd = lane / 8 % 2, late = lane / 16;
  return shared_address(&square) + swizzled(16 * row_block + 8 * (IS_DOWN ? odd : late) + lane % 8,
                                            2 * column_block + (IS_DOWN ? late : odd));
}

struct Upright;  // a right operand whose rows in memory are its rows, not its columns
WGMMA_TEXT(f16, Upright, "k16.f32.f16.f16", ", 1, 1, 0, 1", ", 1, 1, 1")

// Comes before a run of products, once their rows are ready and their sums are the thread's own.
template <int COUNT>
__forceinline__ void begin_products(Rows *rows) {
#if IS_HOPPER
  EACH (i, COUNT * STEPS) pin(rows[i / STEPS][i % STEPS]);
  wgmma_begin();
#endif
}

// sums = rows . right, plus the old sums if `adds`. The square holds `right` transposed, unless
// IS_UPRIGHT.
template <bool IS_UPRIGHT = false>
__forceinline__ void start_product(Sums &sums, const Rows &rows, const Square &right, bool adds) {
#if IS_HOPPER
  const u32 address = shared_address(&right);
  EACH (step, STEPS) {
    if constexpr (IS_UPRIGHT) {
      wgmma<f16, Upright>(sums, rows[step], tile_descriptor(address + 16 * SWIZZLE_BYTES * step, 0),
                          adds || step);
    } else {
      wgmma<f16>(sums, rows[step], tile_descriptor(address, step), adds || step);
    }
  }
#else
  EACH (i, adds ? 0 : 32) sums[i] = 0;
  EACH (step, STEPS)
    EACH (block, 4) {
      u32 bits[4];
      if (IS_UPRIGHT) load_transposed(bits, block_address<true>(right, step, block));
      if (!IS_UPRIGHT) load_matrices(bits, block_address<false>(right, block, step));
      EACH (j, 2)
        mma<f16>(reinterpret_cast<float(&)[4]>(sums[8 * block + 4 * j]), rows[step],
                 {bits[2 * j], bits[2 * j + 1]});
    }
#endif
}

__forceinline__ void commit_products() {
#if IS_HOPPER
  wgmma_commit();
#endif
}

// Keeps the arithmetic on `sums` on its side of this point.
__forceinline__ void settle(Sums &sums) {
  if constexpr (IS_HOPPER) pin(sums);
}

// Waits for all commits but the last PENDING, among which are the products into `sums`.
template <int PENDING>
__forceinline__ void await_products(Sums &sums) {
#if IS_HOPPER
  wgmma_wait<PENDING>();
#endif
  settle(sums);
}
