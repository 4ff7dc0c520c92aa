// Attention on bytes. A block takes 16 queries of one head, and in each round each of its warps 32
// keys. Fragments come straight from memory: as products do not mind the order of their depth, a
// thread holds eight neighbouring keys for two queries, and its scores are already in their places
// as weights. Zero points come in as products with constant fragments.
#include "mma.cuh"
#include "powers.cuh"

constexpr int STEPS = (SIZE + 31) / 32, VALUE_STEPS = (VALUE_SIZE + 31) / 32;
constexpr int SUM_STRIDE = VALUE_STEPS * 32 + 1;

template <class Byte>
__forceinline__ u32 word_of(Byte a, Byte b, Byte c, Byte d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

// A zero point, also as the operand of a product.
template <class Byte>
struct Zero {
  Byte value[1];
  __forceinline__ u32 word() const { return u8(value[0]) * 0x01010101u; }
};

struct Zeros {
  Zero<Query> query;
  Zero<Key> key;
  Zero<Weight> weight;
  Zero<Value> value;
};

struct Place {
  Index head, top;
  const u32 quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  __forceinline__ Index query(const Args &a, int half) const {
    return min(top + quad + 8 * half, QUERIES - 1);
  }
};

// Eight bytes of a query or a key. Past its end they are the zero point, and so count for nothing.
template <class Byte, class Read>
__forceinline__ void read_words(u32 &low, u32 &high, u32 group, Zero<Byte> zero, Read read) {
  Byte bytes[8];
  read(SIZE % 32 ? min(group, u32(SIZE / 8 - 1)) : group, bytes);
  const auto words = bit_cast<uint2>(reinterpret_cast<Lanes<Byte, 8> &>(bytes));
  const bool exists = SIZE % 32 == 0 || group < SIZE / 8;
  low = exists ? words.x : zero.word(), high = exists ? words.y : zero.word();
}

// sums += (left - its zero) (right - its zero), for COUNT right operands.
template <class A, class B, int COUNT>
__forceinline__ void add_centered(i32 (&sums)[COUNT][4], const u32 (&left)[4], Zero<A> left_zero,
                                  const u32 (&right)[COUNT][2], Zero<B> right_zero) {
  const u32 p = left_zero.word(), q = right_zero.word();
  i32 rows[4];
  EACH (e, 4) rows[e] = -32 * left_zero.value[0] * right_zero.value[0];
  mma<A, B>(rows, left, {q, q});
  EACH (j, COUNT) {
    i32 excess[4] = {rows[0], rows[1], rows[2], rows[3]};
    mma<A, B>(excess, {p, p, p, p}, right[j]);
    mma<A, B>(sums[j], left, right[j]);
    EACH (e, 4) sums[j][e] -= excess[e];
  }
}

// scores[half][i] is that of key first + 8 * member + i. Keys past the end get -inf.
__forceinline__ void find_scores(const Args &a, const Place &at, const u32 (&queries)[STEPS][4],
                                 const Zeros &zeros, Index first, float (&scores)[2][8]) {
  i32 sums[4][4] = {};
  EACH (step, STEPS) {
    u32 keys[4][2];
    EACH (j, 4) {
      const Index key = min(first + at.quad / 2 * 8 + 2 * j + at.quad % 2, KEYS - 1);
      read_words(keys[j][0], keys[j][1], 4 * step + at.member, zeros.key,
                 [&](Index group, auto &out) { read_key(a, at.head, key, group, out); });
    }
    add_centered(sums, queries[step], zeros.query, keys, zeros.key);
  }
  EACH (i, 8 / LANES) {
    const Index key = first + 8 * at.member + i * LANES;
    EACH (half, 2) {
      float products[LANES], found[LANES];
      EACH (e, LANES) products[e] = sums[(i * LANES + e) / 2][2 * half + (i * LANES + e) % 2];
      score_of(a, at.head, at.query(a, half), min(key, KEYS - LANES) / LANES, products, found);
      EACH (e, LANES) scores[half][i * LANES + e] = key < KEYS ? found[e] : -INFINITY;
    }
  }
}

// The largest of some scores, and the sum of their powers relative to it.
struct Statistics {
  float most = -INFINITY, total = 0;

  __forceinline__ float base() const { return base_of(most); }
  __forceinline__ void raise(float to) {
    const float before = most;
    most = fmaxf(most, to);
    total *= expf(before - base());
  }
};

// What turns the thread's powers into weights.
__forceinline__ void find_factors(const Place &at, const Statistics (&own)[2],
                                  float (&factors)[2]) {
  __shared__ float2 parts[16][MOST_WARPS + 1];
  EACH (half, 2) {
    Statistics quad = own[half];
    quad.raise(warp_combine<4>(quad.most, Largest()));
    quad.total = warp_combine<4>(quad.total, Sum());
    if (!at.member) parts[at.quad + 8 * half][threadIdx.x / 32] = {quad.most, quad.total};
  }
  __syncthreads();
  EACH (half, 2) {
    float2 some[MOST_WARPS / 4];
    float most = -INFINITY, total = 0;
    EACH (i, MOST_WARPS / 4) {
      const u32 warp = 4 * i + at.member;
      some[i] = warp < blockDim.x / 32 ? parts[at.quad + 8 * half][warp] : float2{-INFINITY, 0};
      most = fmaxf(most, some[i].x);
    }
    most = warp_combine<4>(most, Largest());
    EACH (i, MOST_WARPS / 4) total += some[i].y * expf(some[i].x - most);
    factors[half] = expf(own[half].most - most) / warp_combine<4>(total, Sum());
  }
}

// values[step][i] holds columns 32 * step + 4 * quad and the next three, of the thread's key i.
__forceinline__ void read_values(const Args &a, const Place &at, Index first,
                                 Value (&values)[VALUE_STEPS][8][4]) {
  EACH (step, VALUE_STEPS)
    EACH (i, 8)
      read_value(a, at.head, min(first + 8 * at.member + i, KEYS - 1),
                 min(8 * step + at.quad, u32(VALUE_SIZE / 4 - 1)), values[step][i]);
}

__forceinline__ void mix(const Args &a, const Place &at, const Zeros &zeros, Index first,
                         const float (&powers)[2][8], const float (&factors)[2],
                         const Value (&values)[VALUE_STEPS][8][4], i32 *totals) {
  u32 left[4];
  EACH (half, 2) {
    Weight weights[8];
    EACH (i, 8 / LANES) {
      const Index key = first + 8 * at.member + i * LANES;
      float exact[LANES];
      Weight found[LANES];
      EACH (e, LANES) exact[e] = powers[half][i * LANES + e] * factors[half];
      weight_of(a, at.head, at.query(a, half), min(key, KEYS - LANES) / LANES, exact, found);
      EACH (e, LANES) weights[i * LANES + e] = key < KEYS ? found[e] : zeros.weight.value[0];
    }
    EACH (i, 2)
      left[2 * i + half] =
          word_of(weights[4 * i], weights[4 * i + 1], weights[4 * i + 2], weights[4 * i + 3]);
  }
  EACH (step, VALUE_STEPS) {
    u32 right[4][2];
    EACH (j, 4)
      EACH (i, 2) {
        const auto *four = values[step] + 4 * i;
        right[j][i] = word_of(four[0][j], four[1][j], four[2][j], four[3][j]);
      }
    i32 sums[4][4] = {};
    add_centered(sums, left, zeros.weight, right, zeros.value);
    EACH (j, 4)
      EACH (e, 4)
        atomicAdd(
            totals + (at.quad + e / 2 * 8) * SUM_STRIDE + 32 * step + 8 * at.member + e % 2 * 4 + j,
            sums[j][e]);
  }
}

extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS)
    byte_attention(const __grid_constant__ Args a) {
  __shared__ i32 totals[16 * SUM_STRIDE];
  const Index down = (QUERIES + 15) / 16, turns = (KEYS + blockDim.x - 1) / blockDim.x;
  const Place at = {blockIdx.x / down, blockIdx.x % down * 16};
  start_next();
  for (u32 i = threadIdx.x; i < 16 * SUM_STRIDE; i += blockDim.x) totals[i] = 0;
  await_inputs();
  Zeros zeros;
  read_Query_zero(a, 0, zeros.query.value), read_Key_zero(a, 0, zeros.key.value);
  read_Weight_zero(a, 0, zeros.weight.value), read_Value_zero(a, 0, zeros.value.value);
  u32 queries[STEPS][4];
  EACH (step, STEPS)
    EACH (half, 2)
      read_words(
          queries[step][half], queries[step][2 + half], 4 * step + at.member, zeros.query,
          [&](Index group, auto &out) { read_query(a, at.head, at.query(a, half), group, out); });

  // The keys of the last turn are mixed at once. Those of the others come round again.
  Statistics own[2];
  float factors[2];
#pragma unroll 1
  for (Index round = 0; round < 2 * turns - 1; round++) {
    const Index first =
        (round < turns ? round : round - turns) * blockDim.x + threadIdx.x / 32 * 32;
    Value values[VALUE_STEPS][8][4];
    float scores[2][8];
    read_values(a, at, first, values);
    find_scores(a, at, queries, zeros, first, scores);
    EACH (half, 2) {
      float most = -INFINITY, total = 0;
      EACH (i, 8) most = fmaxf(most, scores[half][i]);
      own[half].raise(most);
      EACH (i, 8) total += scores[half][i] = expf(scores[half][i] - own[half].base());
      own[half].total += total;
    }
    if (round + 1 == turns) find_factors(at, own, factors);
    if (round + 1 >= turns) mix(a, at, zeros, first, scores, factors, values, totals);
  }
  __syncthreads();
#pragma unroll 1
  for (u32 i = threadIdx.x; i < 16 * VALUE_SIZE / 4; i += blockDim.x) {
    const u32 row = i / (VALUE_SIZE / 4), group = i % (VALUE_SIZE / 4);
    float sums[4];
    EACH (e, 4) sums[e] = totals[row * SUM_STRIDE + 4 * group + e];
    if (at.top + row < QUERIES) write(a, at.head, at.top + row, group, sums);
  }
}
