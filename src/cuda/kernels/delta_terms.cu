// All that the chunked delta rule can compute without the state. A block takes one chunk of one
// key head, and the heads that share it two at a time. A warp has 16 tokens.
#include "delta_chunk.cuh"

constexpr int SHARERS = HEADS / KEY_HEADS, SPAN = 8, SPANS = CHUNK / SPAN, PITCH = CHUNK + 4;
// Gates above 1, and corrections that overshoot, make terms that overflow float16 or cancel. A
// chunk with more than this logarithm of such growth is left to the token-by-token rule.
constexpr float MOST_GROWTH = 0.5f;

using Eight = Lanes<float, 8>;

// The product of the gates between two tokens comes from sums of logarithms in spans of 8 tokens,
// and never from a difference. So a gate of exactly 0 or 1 needs no care.
struct Gates {
  Eight within[CHUNK];  // to a token from each one of its own span; 0 from later ones
  Eight across[CHUNK];  // to a token from the end of each span; 0 from its own span on
  Columns out_of_span;  // from a token to the end of its span
  Eight totals;         // the logarithm of a whole span
  float rates[CHUNK];   // c^2 beta
};

// The solver is the inverse of I minus this. The blocks on its diagonal give way to the solver's.
struct Lower {
  float rows[CHUNK][PITCH], padding[16];
};

struct Size {
  float factor;   // c or d
  float squares;  // of k or q
};

struct Shared {
  union {
    Vectors vectors;
    struct {
      Square outgoing;
      Lower lowers[2];
    };
  };
  Gates gates[2];
  Size keys[CHUNK], queries[CHUNK];
  float growths[2][2];  // by head, of each half of the chunk
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Place : Run<CHUNK> {
  const int key_head = blockIdx.x % KEY_HEADS;

  __forceinline__ Place(const Args &a) : Run(a, blockIdx.x / KEY_HEADS) {}
};

__forceinline__ int warp() { return threadIdx.x / 32; }
__forceinline__ int lane() { return threadIdx.x % 32; }
__forceinline__ int row_of(int block, int half) { return 16 * block + 8 * half + lane() / 4; }

// Four rows of keys or queries, each shared by eight threads. Past the end they become zeros.
struct Incoming {
  float x[4][PANELS][8];

  static __forceinline__ int row(int i) { return 16 * warp() + 4 * i + lane() / 8; }

  template <class Read>
  __forceinline__ Incoming(const Place &at, Read read) {
    EACH (i, 4)
      EACH (panel, PANELS) {
        const int piece = 8 * panel + lane() % 8;
        read(at.token(row(i)), min(piece, KEY_SIZE / 8 - 1), x[i][panel]);
        EACH (e, KEY_SIZE % 64 ? 8 : 0) x[i][panel][e] = piece < KEY_SIZE / 8 ? x[i][panel][e] : 0;
      }
  }

  __forceinline__ void scale(const Args &a, const Place &at, Square *to, Size *out_sizes) const {
    float squares[4] = {}, own = 0;
    EACH (i, 4) {
      EACH (e, 8 * PANELS) squares[i] += x[i][e / 8][e % 8] * x[i][e / 8][e % 8];
      squares[i] = warp_combine<8>(squares[i], Sum());
    }
    EACH (i, 4) {
      const float shrink = row(i) < at.count ? power_of_two(-(exponent(squares[i]) >> 1)) : 0;
      EACH (panel, PANELS) to[panel].at(row(i), lane() % 8) = pack_piece(x[i][panel], shrink);
      own = lane() % 4 == i ? squares[i] : own;
    }
    const float factor = norm_factor(a, own) * power_of_two(exponent(own) >> 1);
    const float shrink = power_of_two(-(exponent(own) >> 1));
    if (lane() % 8 < 4) out_sizes[row(lane() % 4)] = {factor, own * shrink * shrink};
  }
};

// On Hopper this runs in the background until `await_vectors`.
__forceinline__ void write_vectors(Vectors &to, const Vectors &from) {
#if IS_HOPPER
  if (threadIdx.x) return;
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(&to),
      "r"(shared_address(&from)), "n"(sizeof to)
      : "memory");
#else
  for (int i = threadIdx.x; i < sizeof to / 16; i += 128)
    reinterpret_cast<uint4 *>(&to)[i] = reinterpret_cast<const uint4 *>(&from)[i];
#endif
}

__forceinline__ void await_vectors() {
  if constexpr (IS_HOPPER) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__forceinline__ void multiply_by_keys(Sums &sums, const Square *left, const Square *keys) {
  Rows rows[PANELS];
  EACH (panel, PANELS)
    EACH (step, STEPS)
      load_matrices(rows[panel][step], block_address<true>(left[panel], warp(), step));
  begin_products<PANELS>(rows);
  EACH (panel, PANELS) start_product(sums, rows[panel], keys[panel], panel);
  commit_products();
  await_products<0>(sums);
}

// A thread's token, of one of two heads.
struct Token {
  int place = threadIdx.x % CHUNK, sharer;
  float decay[1] = {}, beta[1] = {};
  float before = 0, after = 0;  // the logarithms of the gates up to this token, and of the rest

  __forceinline__ Token(const Args &a, const Place &at, int first_sharer)
      : sharer(first_sharer + threadIdx.x / CHUNK) {
    if (place >= at.count || sharer >= SHARERS) return;
    read_decay(a, at.token(place), at.key_head * SHARERS + sharer, 0, decay);
    beta[0] = 1;
#if HAS_BETA
    read_beta(a, at.token(place), at.key_head * SHARERS + sharer, 0, beta);
#endif
  }

  __forceinline__ void sum_within_span(Gates &gates) {
    Eight within;
    EACH (i, SPAN) {
      const bool is_before = SPAN - 1 - i <= place % SPAN;
      const float other = __shfl_sync(~0u, decay[0], SPAN - 1 - i, SPAN);
      within.lanes[SPAN - 1 - i] = is_before ? __expf(before) : 0;
      before += is_before ? other : 0, after += is_before ? 0 : other;
    }
    gates.within[place] = within;
    gates.out_of_span.set(place, __expf(after));
    if (place % SPAN == SPAN - 1) gates.totals.lanes[place / SPAN] = before;
  }

  __forceinline__ void sum_across_spans(Gates &gates) {
    const Eight totals = gates.totals;
    Eight across;
    EACH (i, SPANS) {
      const int other = SPANS - 1 - i;
      across.lanes[other] = other < place / SPAN ? __expf(before) : 0;
      before += other < place / SPAN ? totals.lanes[other] : 0;
      after += other > place / SPAN ? totals.lanes[other] : 0;
    }
    gates.across[place] = across;
  }

  // The logarithm of the most that this token can multiply an error of the state by, if above 1.
  __forceinline__ float growth(const Shared &shared) const {
    const Size key = shared.keys[place];
    const float kept = HAS_BETA ? 1 - beta[0] * key.factor * key.factor * key.squares : 1;
    const bool is_in_range = key.squares + shared.queries[place].squares < INFINITY;
    return is_in_range ? fmaxf(decay[0] + __logf(fmaxf(fabsf(kept), 1)), 0) : INFINITY;
  }

  __forceinline__ void sum_growth(Shared &shared) const {
    const float sum = warp_combine<32>(growth(shared), Sum());
    if (!lane()) shared.growths[sharer % 2][place / 32] = sum;
  }

  __forceinline__ void write(const Args &a, Shared &shared, Terms *all) const {
    const float so_far = expf(before), factor = shared.keys[place].factor;
    const float of_value = factor * beta[0];
    const u32 most = __reduce_max_sync(~0u, __float_as_uint(fabsf(of_value)));
    shared.gates[sharer % 2].rates[place] = factor * of_value;
    if (sharer >= SHARERS) return;
    Terms &terms = all[sharer];
    terms.of_value.set(place, of_value);
    terms.of_recalled.set(place, factor * of_value * so_far);
    terms.so_far.set(place, so_far);
    terms.to_end.set(place, __expf(after));
    terms.of_output.set(place, shared.queries[place].factor * SCALE);
    if (!lane()) terms.most_of_value[place / 32] = __uint_as_float(most);
    const bool grows = shared.growths[sharer % 2][0] + shared.growths[sharer % 2][1] > MOST_GROWTH;
    if (place == CHUNK - 1) terms.gate = grows ? INFINITY * 0 : so_far, terms.padding = 0;
  }
};

__forceinline__ void gates_between(const Gates &gates, Sums &out) {
  Eight across[2];
  Lanes<float, 2> within[2];
  EACH (half, 2) {
    across[half] = gates.across[row_of(warp(), half)];
    within[half] = load<2>(gates.within[row_of(warp(), half)].lanes, lane() % 4);
  }
  const auto out_of_span = gates.out_of_span.own();
  EACH (i, 32) {
    const int span = i / 4, half = i / 2 % 2;
    out[i] = span == 2 * warp() + half ? within[half].lanes[i % 2]
                                       : across[half].lanes[span] * out_of_span[i];
  }
}

// A warp's 16 rows pass through shared memory, and leave in whole pieces as the `block`-th.
__forceinline__ void write_rows(Square &to, int block, Square &outgoing, const Sums &sums) {
  __syncwarp();
  EACH (i, 16)
    outgoing.at<u32>(row_of(warp(), i % 2), i / 2, lane() % 4) = pack(sums[2 * i], sums[2 * i + 1]);
  __syncwarp();
  EACH (i, 4)
    reinterpret_cast<uint4 *>(&to)[128 * block + 32 * i + lane()] =
        reinterpret_cast<const uint4 *>(&outgoing)[128 * warp() + 32 * i + lane()];
}

__forceinline__ void apply_gates(Shared &shared, int head, const Sums &overlaps, const Sums &scores,
                                 Terms &terms) {
  Sums x;
  gates_between(shared.gates[head], x);
  EACH (half, HAS_BETA * 2) {
    const int row = row_of(warp(), half);
    const float rate = -shared.gates[head].rates[row];
    EACH (span, SPANS) {
      const int i = 4 * span + 2 * half;
      if (span / 2 <= warp())
        store<2>(shared.lowers[head].rows[row], 4 * span + lane() % 4,
                 {rate * x[i] * overlaps[i], rate * x[i + 1] * overlaps[i + 1]});
    }
  }
  EACH (i, 32) x[i] *= scores[i];
  write_rows(terms.mixer, warp(), shared.outgoing, x);
}

// By substitution, a column for each thread. Repeated squaring loses all precision when keys are
// alike.
__forceinline__ void invert_diagonal_block(Lower &lower) {
  const int top = 16 * warp(), column = lane() % 16;
  float x[16];
  EACH (i, 16) {
    x[i] = i == column;
    EACH (group, (i + 3) / 4) {
      const auto row = load<4>(&lower.rows[top + i][top], group);
      EACH (e, 4)
        if (4 * group + e < i) x[i] += row.lanes[e] * x[4 * group + e];
    }
  }
  __syncwarp();
  EACH (i, 16) lower.rows[top + i][top + column] = x[i];
}

// sums += left . the 16 x 16 block at `right`, in float32. A thread takes the depths that it holds.
__forceinline__ void add_block_product(float *sums, const Fragment<4> (&left)[2],
                                       const float *right) {
  right += threadIdx.x % 4 * 2 * PITCH + threadIdx.x % 32 / 4;
  EACH (k, 2)
    EACH (j, 2) {
      Fragment<2> columns;
      EACH (e, 2) columns.set(e, right[(8 * k + e) * PITCH + 8 * j]);
      multiply_add<float, true>(reinterpret_cast<float(&)[4]>(sums[4 * j]), left[k], columns);
    }
}

// The `last`-th 16 rows of the inverse, by substitution in blocks from right to left.
__forceinline__ void invert_rows(const Lower &lower, int last, Sums &x) {
  EACH (i, 32) x[i] = row_of(last, i / 2 % 2) == i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
  EACH (i, STEPS) {
    const int block = STEPS - 1 - i;
    if (block > last) continue;
    Fragment<4> left[2];
    const auto take_block = [&] {
      EACH (e, 8) left[e / 4].set(e % 2 * 2 + e / 2 % 2, x[8 * block + e]);
    };
    take_block();
    EACH (e, 8) x[8 * block + e] = 0;
    add_block_product(x + 8 * block, left, &lower.rows[16 * block][16 * block]);
    take_block();
    EACH (j, block) add_block_product(x + 8 * j, left, &lower.rows[16 * block][16 * j]);
  }
}

// Later rows take longer, so the warps take those of the second head in reverse.
__forceinline__ void write_solvers(Shared &shared, int heads, Terms *terms) {
#if HAS_BETA
#pragma unroll 1
  for (int head = 0; head < heads; head++) {
    const int block = __shfl_sync(~0u, head ? STEPS - 1 - warp() : warp(), 0);
    Sums x;
    invert_rows(shared.lowers[head], block, x);
    write_rows(terms[head].solver, block, shared.outgoing, x);
  }
#endif
}

extern "C" __global__ void __launch_bounds__(128, SHARERS > 2 ? 3 : 4)
    delta_terms(const __grid_constant__ Args a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared &shared = *reinterpret_cast<Shared *>(memory);
  // A later part of a sequence starts only once the part before is being carried, so its inputs are
  // there. It runs beside that kernel, and its last block keeps it from ending sooner.
  if (!FIRST_TOKEN) await_inputs();
  start_next();
  const Place at(a);
  const u64 index = FIRST_TOKEN / CHUNK * KEY_HEADS + blockIdx.x;
  if (!at.count) return;
  Token token(a, at, 0);
  const Incoming keys(
      at, [&](Index token, int piece, float(&x)[8]) { read_key(a, token, at.key_head, piece, x); });
  const Incoming queries(at, [&](Index token, int piece, float(&x)[8]) {
    read_query(a, token, at.key_head, piece, x);
  });
  keys.scale(a, at, shared.vectors.keys, shared.keys);
  queries.scale(a, at, shared.vectors.queries, shared.queries);
  if constexpr (IS_HOPPER) publish_shared();
  __syncthreads();
  write_vectors(reinterpret_cast<Vectors *>(ALL_VECTORS)[index], shared.vectors);
  Sums overlaps, scores;
  if (HAS_BETA) multiply_by_keys(overlaps, shared.vectors.keys, shared.vectors.keys);
  multiply_by_keys(scores, shared.vectors.queries, shared.vectors.keys);

  Terms *const terms = reinterpret_cast<Terms *>(ALL_TERMS) + index * SHARERS;
#pragma unroll 1
  for (int first = 0; first < SHARERS; first += 2) {
    const int heads = min(2, SHARERS - first);
    if (first) token = Token(a, at, first);
    token.sum_within_span(shared.gates[token.sharer % 2]);
    token.sum_growth(shared);
    __syncthreads();
    token.sum_across_spans(shared.gates[token.sharer % 2]);
    token.write(a, shared, terms);
    await_vectors();
    __syncthreads();
#pragma unroll 1
    for (int head = 0; head < heads; head++)
      apply_gates(shared, head, overlaps, scores, terms[first + head]);
    if (HAS_BETA) invert_diagonal_block(shared.lowers[lane() / 16]);
    __syncthreads();
    write_solvers(shared, heads, terms + first);
  }
  if (FIRST_TOKEN && blockIdx.x + 1 == gridDim.x) await_inputs();
}
