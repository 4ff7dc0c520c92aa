// The weights of a thin layer: in device memory, in shared memory and in registers.
//
// A tile is 16 rows of the weight; in a gated layer, eight of the gate's and eight of the other
// factor's. A step is STEP_CHUNKS chunks of 16 bytes of each row, and a round SPLIT steps. A piece
// is one round of GROUPS tiles: an item for each warp. The pieces of SPAN rounds of the same tiles
// follow each other, as device memory is faster on long stretches.
//
// On Hopper the copy engine brings them. Copies by threads would hold up all other loads of the
// multiprocessor, also those of the kernel ahead, until device memory has answered.
#pragma once
#if HAS_COPY_ENGINE
#include "hopper.cuh"
#else
#include "mma.cuh"
#endif

constexpr int WARPS = SPLIT * GROUPS, THREADS = 32 * WARPS;
constexpr int CHUNK_FIELDS = 128 / BITS;
constexpr int STEP_FIELDS = STEP_CHUNKS * CHUNK_FIELDS, STEP_BYTES = STEP_CHUNKS * 16;
constexpr int STEPS = (K + STEP_FIELDS - 1) / STEP_FIELDS, ROUNDS = (STEPS + SPLIT - 1) / SPLIT;
constexpr int TURNS = (TILES + GROUPS - 1) / GROUPS, PIECES = ROUNDS * TURNS;
constexpr int TILE_OUTPUTS = GATED ? 8 : 16;

constexpr int TILE_BYTES = 16 * (PITCH + SCALE_PITCH + ZERO_PITCH);

// Of one of the block's tiles. The blocks take turns, so together they read one stretch of memory.
__forceinline__ Index first_output(u32 tile) {
  return (Index(tile) * GRID + blockIdx.x) * TILE_OUTPUTS;
}

// A warp's copies to one stage. Addresses and sizes are multiples of 16.
struct Copies {
  static constexpr int COPIERS = HAS_COPY_ENGINE ? 1 : 32;  // the lanes that call `add` together
  u32 barrier, bytes = 0;

  __forceinline__ void add(char *to, const char *from, u32 size) {
#if HAS_COPY_ENGINE
    u64 policy;  // each is read once, so L2 is better spent on all else
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
        "l"(from), "r"(size), "r"(barrier), "l"(policy)
        : "memory");
    bytes += size;
#else
    for (u32 at = threadIdx.x % 32 * 16; at < size; at += 32 * 16)
      copy_async(shared_address(to) + at, from + at, true);
#endif
  }
};

// A matrix with an item for each block. Its rows start anywhere, so a tile holds the aligned chunks
// around a round's items. Those of a step lie at a multiple of ALIGNED.
template <int ITEM_BITS, int STRIP_PITCH, int ALIGNED, int OFFSET>
struct Strip {
  static constexpr Index WIDTH = (BLOCKS * ITEM_BITS + 7) / 8, BYTES = N * WIDTH;
  // Eight whole rows take one copy.
  static constexpr bool IS_JOINED = ROUNDS == 1 && WIDTH % 2 == 0;
  static constexpr u32 APART = IS_JOINED ? WIDTH : STRIP_PITCH;

  static __forceinline__ u32 first_block(u32 step) { return step * STEP_FIELDS / BLOCK; }
  static __forceinline__ u32 start(u32 step) { return first_block(step) * ITEM_BITS / 8; }

  // How far into its chunk a round starts.
  static __forceinline__ u32 margin(Index output, u32 round) {
    return IS_JOINED ? 0 : (output * WIDTH + start(round * SPLIT)) & (16 - ALIGNED);
  }

  // Row `i` of the half tile that starts at output `first`.
  static __forceinline__ void fetch(Copies &copies, char *tile, u32 half, const void *matrix,
                                    Index first, int i, u32 round) {
    if (IS_JOINED && i) return;
    constexpr u32 FIELDS = SPLIT * STEP_FIELDS;
    const u32 blocks = min(u32(BLOCKS), ((round + 1) * FIELDS - 1) / u32(BLOCK) + 1);
    const u32 ahead = margin(first + i, round), own = start(round * SPLIT);
    const u32 wanted = IS_JOINED ? (N % 8 ? min(N - first, Index(8)) : 8) * WIDTH
                                 : ahead + (blocks * ITEM_BITS + 7) / 8 - own;
    const char *from = (const char *)matrix + (first * WIDTH + own) + i * WIDTH - ahead;
    char *to = tile + OFFSET + (8 * half + i) * APART;
    u32 size = (wanted + 15) / 16 * 16;
    if (BYTES % 16 && from + size > (const char *)matrix + BYTES) {
      size -= 16;
      for (u32 byte = threadIdx.x % Copies::COPIERS; byte < BYTES % 16; byte += Copies::COPIERS)
        to[size + byte] = from[size + byte];
      if (!size) return;
    }
    copies.add(to, from, size);
  }

  static __forceinline__ const char *items(const char *tile, u32 row, Index top, u32 round,
                                           u32 step) {
    return tile + OFFSET + row * APART +
           (margin(top + row % TILE_OUTPUTS, round) + start(step) - start(round * SPLIT));
  }
};

#if BITS < 16
using Scales = Strip<8 * sizeof(T), SCALE_PITCH, SCALES_ALIGNED, 16 * PITCH>;
#endif
#if ZERO_BITS
using Zeros = Strip<ZERO_BITS, ZERO_PITCH, ZEROS_ALIGNED, 16 * (PITCH + SCALE_PITCH)>;
#endif

// Past the end of a row, a tile holds anything.
__forceinline__ bool is_in_row(u32 step, int field) {
  return field < K - (STEPS - 1) * STEP_FIELDS || step < STEPS - 1;
}

// One step of one tile, in a warp's registers. Lane l has rows l / 4 and l / 4 + 8, by `h`: a word
// of each chunk, and the scale and zero point of each run. A run lies within one block. Of a
// half-precision weight it has every fourth chunk instead.
struct Item {
  static constexpr int RUNS = STEP_FIELDS / RUN;
  // Each run then has the block after that of the one before.
  static constexpr bool IS_REGULAR = STEP_FIELDS % BLOCK == 0 || BLOCK % STEP_FIELDS == 0;
  u32 pairs[STEP_CHUNKS / 2][4];
  using Floats = Lanes<u32, (RUNS * sizeof(T) + 3) / 4>;  // as T, each would take a register
  using Unpacked = Lanes<T, sizeof(Floats) / sizeof(T)>;
  Floats scales[2], float_zeros[2];
  u8 zeros[2][RUNS];

  __forceinline__ u32 word(int chunk, int h) const { return pairs[chunk / 2][chunk % 2 * 2 + h]; }
  static __forceinline__ float at(Floats floats, int run) {
    return widen(bit_cast<Unpacked>(floats).lanes[run]);
  }
  __forceinline__ float scale(int run, int h) const { return at(scales[h], run); }
  __forceinline__ u32 zero(int run, int h) const {
    return ZERO_BITS && ZERO_BITS <= 8 ? zeros[h][run] : 1 << (BITS - 1);
  }

  // How far the zero point lies above the middle of the range.
  __forceinline__ float surplus(int run, int h) const {
    constexpr int MIDDLE = 1 << (BITS - 1);
    return ZERO_BITS > 8 ? at(float_zeros[h], run) - MIDDLE : float(int(zero(run, h)) - MIDDLE);
  }

  static __forceinline__ u32 block(u32 step, int run) {
    return ((IS_REGULAR ? 0 : step * STEP_FIELDS % BLOCK) + run * RUN) / BLOCK;
  }

  template <int ALIGNED>
  static __forceinline__ void read_floats(Floats &out, const char *items, u32 step) {
    Unpacked all = {};
    constexpr int FITTING = ALIGNED / sizeof(T), AT_ONCE = !IS_REGULAR      ? 1
                                                           : RUNS < FITTING ? RUNS
                                                                            : FITTING;
    EACH (i, RUNS / AT_ONCE) {
      const auto read = load_whole<AT_ONCE>((const T *)items, IS_REGULAR ? i : block(step, i));
      EACH (e, AT_ONCE) all.lanes[i * AT_ONCE + e] = read.lanes[e];
    }
    out = bit_cast<Floats>(all);
    for (u32 &word : out.lanes) asm("" : "+r"(word));
  }

  __forceinline__ void read(const char *tile, Index top, u32 round, u32 part) {
    const u32 lane = threadIdx.x % 32, step = round * SPLIT + part;
#if BITS == 16
    EACH (h, 2)
      EACH (i, STEP_CHUNKS / 4) {
        const char *row = tile + (lane / 4 + 8 * h) * PITCH + part * STEP_BYTES;
        const auto words = load<4>((const u32 *)row, 4 * i + lane % 4);
        EACH (e, 4) pairs[2 * i + e / 2][e % 2 * 2 + h] = words.lanes[e];
      }
#else
    EACH (pair, STEP_CHUNKS / 2)
      load_matrices(pairs[pair], shared_address(tile) + lane % 16 * PITCH + part * STEP_BYTES +
                                     (2 * pair + lane / 16) * 16);
    EACH (h, 2) {
      const u32 row = lane / 4 + 8 * h;
      read_floats<SCALES_ALIGNED>(scales[h], Scales::items(tile, row, top, round, step), step);
#if ZERO_BITS > 8
      read_floats<ZEROS_ALIGNED>(float_zeros[h], Zeros::items(tile, row, top, round, step), step);
#elif ZERO_BITS
      const char *points = (const char *)__builtin_assume_aligned(
          Zeros::items(tile, row, top, round, step), ZEROS_ALIGNED);
      EACH (run, RUNS) {
        const u32 bit = Zeros::first_block(step) * BITS % 8 + block(step, run) * BITS;
        zeros[h][run] = u8(points[bit / 8]) >> bit % 8 & ((1 << BITS) - 1);
      }
#endif
    }
#endif
  }
};

// Half a tile, which is eight neighbouring rows of one weight.
__forceinline__ void fetch_half(const Args &a, Copies &copies, char *tile, Index top, u32 round,
                                u32 half) {
  const u32 at = round * SPLIT * STEP_BYTES;
  const u32 size = ROW_BYTES % (SPLIT * STEP_BYTES)
                       ? min(u32(SPLIT * STEP_BYTES), u32(ROW_BYTES) - at)
                       : SPLIT * STEP_BYTES;
  const Index first = top + (GATED ? 0 : 8 * half);
  const char *from = (const char *)(half ? OTHER_WEIGHT : WEIGHT) + u64(first) * ROW_BYTES + at;
  if (first >= N) return;
  EACH (i, 8) {
    if (N % 8 && first + i >= N) break;
    copies.add(tile + (8 * half + i) * PITCH, from + i * ROW_BYTES, size);
#if BITS < 16
    Scales::fetch(copies, tile, half, half ? OTHER_SCALES : SCALES, first, i, round);
#endif
#if ZERO_BITS
    Zeros::fetch(copies, tile, half, half ? OTHER_ZEROS : ZEROS, first, i, round);
#endif
  }
}
