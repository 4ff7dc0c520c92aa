// Attention of a few queries to a cache, which it also appends to. A block takes 16 rows of
// (query, head) that share a key head. The warps of all blocks along x take turns at the tiles of
// 16 keys, each through its own ring. The new keys never leave the chip: they are one more tile.
#include "attend_merge.cuh"
#include "mma.cuh"
#if CLUSTER
#include "hopper.cuh"
#endif

constexpr int THREADS = 32 * WARPS, GROUP = HEADS / KEY_HEADS, TILE = 16;
constexpr int ROW_CHUNKS = SIZE * sizeof(T) / 16, STRIDE = 16 * ROW_CHUNKS + 16;
constexpr int TILE_BYTES = TILE * STRIDE, RING_BYTES = STAGES * 2 * TILE_BYTES;
constexpr int QUERY_TILE = 0, NEW_TILES = TILE_BYTES, RINGS = (APPENDS ? 3 : 1) * TILE_BYTES;
constexpr int SPAN = QUERY_TILE + 16 * ROW_CHUNKS;  // in a row's padding
constexpr int RESULT_STRIDE = SIZE + 4;

// What a block works on.
struct Place {
  const u32 entry = blockIdx.z, key_head = blockIdx.y % KEY_HEADS;
  const u32 top = blockIdx.y / KEY_HEADS * TILE;

  // Of the heads of all queries.
  __forceinline__ Index row(const Args &a, u32 own) const {
    return (entry * QUERIES + (top + own) / GROUP) * HEADS + key_head * GROUP + (top + own) % GROUP;
  }

  // Where a position's row starts in a cache, in chunks.
  __forceinline__ u64 in_cache(const Args &a, u32 position) const {
#ifdef TABLE
    const u64 block = TABLE[entry * TABLE_WIDTH + position / CACHE_ROWS];
    return ((block * CACHE_ROWS + position % CACHE_ROWS) * KEY_HEADS + key_head) * ROW_CHUNKS;
#else
    return (u64(entry * KEY_HEADS + key_head) * CACHE_ROWS + position) * ROW_CHUNKS;
#endif
  }
};

// The keys of an entry. It may be read before the inputs are there, and is then a guess.
struct Span {
  u32 first, length;

  __forceinline__ Span(const Args &a, u32 entry) : first(*(const volatile u32 *)(FIRST + entry)) {
#ifdef LENGTHS
    length = *(const volatile u32 *)(LENGTHS + entry);
#else
    length = first + QUERIES;
#endif
  }

  // The cached ones that some query may see.
  __forceinline__ u32 begin() const { return WINDOW && first >= WINDOW ? first - WINDOW + 1 : 0; }
  __forceinline__ u32 end(const Args &a) const {
    return min(APPENDS ? min(first, length) : length, u32(CAPACITY));
  }
  __forceinline__ u32 tiles(const Args &a) const {
    return (end(a) - min(begin(), end(a)) + TILE - 1) / TILE;
  }
};

__forceinline__ void fetch_tile(const Args &a, const Place &place, Span span, u32 to, u32 tile) {
  if (tile < span.tiles(a)) {
    const u32 start = span.begin() + tile * TILE, end = span.end(a);
    EACH (i, ROW_CHUNKS / 2) {
      const u32 row = (threadIdx.x % 32 + 32 * i) / ROW_CHUNKS;
      const u32 chunk = (threadIdx.x % 32 + 32 * i) % ROW_CHUNKS;
#ifdef TABLE
      const u64 at = place.in_cache(a, min(start + row, end - 1)) + chunk;
#else
      const u64 at = place.in_cache(a, start) + threadIdx.x % 32 + 32 * i;
#endif
      const u32 own = to + row * STRIDE + chunk * 16;
      copy_async(own, (const uint4 *)KEYS + at, start + row < end);
      copy_async(own + TILE_BYTES, (const uint4 *)VALUES + at, start + row < end);
    }
  }
  commit_copies();
}

// A thread's share of a head. Neighbouring threads take one head together.
struct Channels {
  static constexpr int FOURS = SIZE > 128 ? 2 : 1, USED = SIZE / 4 / FOURS;
  static constexpr int THREADS = USED > 16 ? 32 : USED > 8 ? 16 : 8, WARP_ROWS = 32 / THREADS;
  const bool is_used = threadIdx.x % THREADS < USED;
  const u32 first = is_used ? threadIdx.x % THREADS * FOURS : 0;
  float values[FOURS][4];

  template <class Read>
  __forceinline__ Channels(const Args &a, Read read, Index row) {
    EACH (i, FOURS) read(a, row, first + i, values[i]);
  }

  __forceinline__ void normalise(const Channels &raw, float epsilon) {
    float sum = 0;
    EACH (i, FOURS)
      EACH (e, 4) sum += raw.values[i][e] * raw.values[i][e];
    sum = warp_combine<THREADS>(is_used ? sum : 0, Sum());
    EACH (i, FOURS)
      EACH (e, 4) values[i][e] *= rsqrtf(fmaf(sum, 1.f / SIZE, epsilon));
  }

  __forceinline__ void put(void *row) const {
    EACH (i, FOURS) {
      Lanes<T, 4> lanes;
      EACH (e, 4) lanes.lanes[e] = convert<T>(values[i][e]);
      if (is_used) store((T *)row, first + i, lanes);
    }
  }
};

#define READER(name) [](const Args &a, Index row, u32 at, float(&out)[4]) { name(a, row, at, out); }

__forceinline__ void stage_query(const Args &a, const Place &place, u32 own, char *shared) {
  const Index row = place.row(a, min(own, u32(QUERIES * GROUP - 1 - place.top)));
  Channels query(a, READER(read_query), row);
#ifdef QUERY_EPSILON
  query.normalise(Channels(a, READER(read_raw_query), row), QUERY_EPSILON);
#endif
  query.put(shared + QUERY_TILE + own * STRIDE);
}

#if APPENDS
// Every block takes the new rows. One writes them to the caches, unless a check has failed: their
// position may then be a stand-in.
template <bool IS_VALUE>
__forceinline__ void stage_new_row(const Args &a, const Place &place, u32 own, char *shared) {
  const Index row =
      (place.entry * QUERIES + min(own, u32(QUERIES - 1))) * KEY_HEADS + place.key_head;
  Channels head =
      IS_VALUE ? Channels(a, READER(read_value), row) : Channels(a, READER(read_key), row);
  const Span span(a, place.entry);
  const bool has_failed = *static_cast<volatile u32 *>(&a.status->is_set);
#ifdef KEY_EPSILON
  if (!IS_VALUE) head.normalise(Channels(a, READER(read_raw_key), row), KEY_EPSILON);
#endif
  if (own >= QUERIES) return;
  if (span.first + own < span.length)
    head.put(shared + NEW_TILES + (IS_VALUE * TILE + own) * STRIDE);
  if (!blockIdx.x && !place.top && !has_failed)
    head.put((uint4 *)(IS_VALUE ? VALUES : KEYS) + place.in_cache(a, span.first + own));
}
#endif

// Reading the span is a task of its own, so that no other load waits for it.
__forceinline__ void stage_tokens(const Args &a, const Place &place, u32 warp, char *shared) {
  constexpr u32 ROWS = Channels::WARP_ROWS, QUERY_TASKS = (MOST_ROWS + ROWS - 1) / ROWS;
  const u32 new_tasks = APPENDS * (QUERIES + ROWS - 1) / ROWS,
            own = threadIdx.x % 32 / Channels::THREADS;
#pragma unroll 1
  for (u32 task = warp; task <= QUERY_TASKS + 2 * new_tasks; task += WARPS) {
    if (task < QUERY_TASKS)
      stage_query(a, place, task * ROWS + own, shared);
    else if (task == QUERY_TASKS + 2 * new_tasks)
      *(Span *)(shared + SPAN) = Span(a, place.entry);
#if APPENDS
    else if ((task - QUERY_TASKS) % 2)
      stage_new_row<true>(a, place, (task - QUERY_TASKS) / 2 * ROWS + own, shared);
    else
      stage_new_row<false>(a, place, (task - QUERY_TASKS) / 2 * ROWS + own, shared);
#endif
  }
}

// A warp's attention so far. Each lane has a part of rows lane / 4 and lane / 4 + 8.
struct Running {
  float sums[SIZE / 16][1][2][4] = {}, tops[2] = {-INFINITY, -INFINITY}, totals[2] = {};

  // Turns scores into weights. The tile's keys start at `start`, and those from `end` are none.
  __forceinline__ void weigh(const Args &a, float (&scores)[2][4], u32 position, u32 start, u32 end,
                             int h) {
    float top = tops[h];
    EACH (i, 4) {
      float &score = scores[i / 2][2 * h + i % 2];
      const u32 key = start + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
#ifdef SOFTCAP
      score = tanhf(score * (SCALE / SOFTCAP)) * (SOFTCAP * LOG2_E);
#else
      score *= SCALE * LOG2_E;
#endif
      if (key >= end || (CAUSAL && key > position) || (WINDOW && key + WINDOW <= position))
        score = -INFINITY;
      top = fmaxf(top, score);
    }
    top = warp_combine<4>(top, Largest());
    const float kept = power_of_two(tops[h] - base_of(top));
    tops[h] = top;
    totals[h] *= kept;
    EACH (i, 4) {
      float &score = scores[i / 2][2 * h + i % 2];
      totals[h] += score = power_of_two(score - base_of(top));
    }
    EACH (j, SIZE / 16)
      EACH (i, 4) sums[j][0][i / 2][2 * h + i % 2] *= kept;
  }

  __forceinline__ void add_values(const float (&weights)[2][4], const char *values) {
    const u32 lane = threadIdx.x % 32;
    const auto left = [&](u32(&out)[4], int, int k) {
      EACH (e, 4) {
        const float *pair = weights[e / 2] + e % 2 * 2;
        if constexpr (sizeof(T) == 4)
          out[e] = __float_as_uint(weights[k][e % 2 * 2 + e / 2]);
        else
          out[e] = bit_cast<u32>(Lanes<T, 2>{convert<T>(pair[0]), convert<T>(pair[1])});
      }
    };
    EACH (j, SIZE / 16)
      multiply_step<T, T, EXACT, sizeof(T) / 2>(sums[j], left, [&](u32(&out)[4], int, int k) {
        if constexpr (sizeof(T) == 4) {
          EACH (e, 4)
            out[e] = ((const u32 *)(values + (8 * k + lane % 4 * 2 + e / 2) *
                                                 STRIDE))[16 * j + e % 2 * 8 + lane / 4];
        } else {
          load_transposed(out, shared_address(values) + (lane % 8 + lane / 16 * 8) * STRIDE +
                                   (2 * j + lane / 8 % 2) * 16);
        }
      });
  }

  __forceinline__ void add_tile(const Args &a, const char *queries, const char *keys, u32 first,
                                u32 top, u32 start, u32 end) {
    const u32 lane = threadIdx.x % 32, own = lane % 16 * STRIDE + lane / 16 * 16;
    float scores[1][2][4] = {};
    multiply_step<T, T, EXACT, ROW_CHUNKS / 2>(
        scores,
        [&](u32(&out)[4], int, int k) {
          load_matrices(out, shared_address(queries) + own + 32 * k);
        },
        [&](u32(&out)[4], int, int k) { load_matrices(out, shared_address(keys) + own + 32 * k); });
    EACH (h, (MOST_ROWS + 7) / 8)
      weigh(a, scores[0], first + (top + lane / 4 + 8 * h) / GROUP, start, end, h);
    add_values(scores[0], keys + TILE_BYTES);
  }

  __forceinline__ void put_down(float *results) {
    const u32 lane = threadIdx.x % 32;
    EACH (h, (MOST_ROWS + 7) / 8) {
      float *row = results + (lane / 4 + 8 * h) * RESULT_STRIDE;
      const float total = warp_combine<4>(totals[h], Sum());
      if (lane / 4 + 8 * h >= MOST_ROWS) continue;
      if (lane % 4 == 0) store<2>(row + SIZE, 0, {tops[h], total});
      EACH (j, SIZE / 8) {
        const float *pair = sums[j / 2][0][j % 2] + 2 * h;
        store<2>(row + 8 * j, lane % 4, {pair[0], pair[1]});
      }
    }
  }
};

__forceinline__ u32 part_count(const Args &a, const Place &place) {
  return min(TILE, u32(QUERIES * GROUP - place.top)) * ROW_PARTS;
}

// The warps' results lie in their rings.
__forceinline__ Part block_part(const char *shared, u32 item) {
  return merge<WARPS>([&](int warp) {
    const float *row =
        (const float *)(shared + RINGS + warp * RING_BYTES) + item / ROW_PARTS * RESULT_STRIDE;
    const auto sums = load<4>(row, item % ROW_PARTS);
    const auto ends = load<2>(row + SIZE, 0);
    return Part{
        {sums.lanes[0], sums.lanes[1], sums.lanes[2], sums.lanes[3]}, ends.lanes[0], ends.lanes[1]};
  });
}

#if CLUSTER

// Each block of a cluster finishes every CLUSTER-th Part, and gets those from all blocks.
constexpr int BARRIER = RINGS + WARPS * RING_BYTES, INBOX = BARRIER + 16;

__forceinline__ void prepare(const Args &a, const Place &place, char *shared) {
  if (!threadIdx.x) {
    const u32 own = (part_count(a, place) + CLUSTER - 1 - blockIdx.x) / CLUSTER;
    barrier_init(shared_address(shared + BARRIER), 1);
    barrier_expect(shared_address(shared + BARRIER), own * CLUSTER * 6 * sizeof(float));
    publish_barriers();
  }
  __syncwarp();
  cluster_meet();
}

__forceinline__ void send(const Part &part, u32 to, u32 barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0 + 16], {%6, %7}, [%1];" ::
          "r"(to),
      "r"(barrier), "f"(part.sums[0]), "f"(part.sums[1]), "f"(part.sums[2]), "f"(part.sums[3]),
      "f"(part.top), "f"(part.total)
      : "memory");
}

__forceinline__ void finish(const Args &a, const Place &place, char *shared) {
#pragma unroll 1
  for (u32 item = threadIdx.x; item < part_count(a, place); item += THREADS) {
    const u32 owner = in_block(shared_address(shared), item % CLUSTER);
    send(block_part(shared, item),
         owner + INBOX + (item - item % CLUSTER + blockIdx.x) * sizeof(Part), owner + BARRIER);
  }
#pragma unroll 1
  for (u32 at = (THREADS - 1 - threadIdx.x) * CLUSTER; at + blockIdx.x < part_count(a, place);
       at += THREADS * CLUSTER) {
    const u32 item = at + blockIdx.x;
    const Index row = place.row(a, item / ROW_PARTS);
    barrier_wait(shared_address(shared + BARRIER), 0);
    const Part *parts = (const Part *)(shared + INBOX) + at;
    write_part(a, merge<CLUSTER>([&](int i) { return parts[i]; }), row, item % ROW_PARTS);
  }
}

#else

__forceinline__ void prepare(const Args &, const Place &, char *) {}

__forceinline__ void finish(const Args &a, const Place &place, char *shared) {
#pragma unroll 1
  for (u32 item = threadIdx.x; item < part_count(a, place); item += THREADS) {
    const Part part = block_part(shared, item);
    const Index row = place.row(a, item / ROW_PARTS);
    if (gridDim.x == 1)
      write_part(a, part, row, item % ROW_PARTS);
    else
      ((Part *)PARTS)[(u64(row) * ROW_PARTS + item % ROW_PARTS) * gridDim.x + blockIdx.x] = part;
  }
}

#endif

extern "C" __global__ void __maxnreg__(REGISTERS) attend_few(const __grid_constant__ Args a) {
  extern __shared__ __align__(128) char shared[];
  const Place place;
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const u32 worker = warp * gridDim.x + blockIdx.x, workers = WARPS * gridDim.x;
  char *ring = shared + RINGS + warp * RING_BYTES;
  const auto fetch = [&](Span span, u32 stage, u32 tile) {
    fetch_tile(a, place, span, shared_address(ring) + stage * 2 * TILE_BYTES, tile);
  };
  const auto fill_ring = [&](Span span) {
#pragma unroll 1
    for (u32 stage = 0; stage < STAGES; stage++) fetch(span, stage, worker + stage * workers);
  };
  start_next();

  // The lengths were mostly written long before, so a cache that is at rest need not wait for them.
  const Span guess(a, place.entry);
  if (IS_AT_REST) fill_ring(guess);
  for (u32 i = threadIdx.x; i < APPENDS * TILE_BYTES / 16; i += THREADS)
    ((uint4 *)(shared + NEW_TILES + TILE_BYTES))[i] = {};
  prepare(a, place, shared);
  __syncthreads();
  await_inputs();
  if (!IS_AT_REST) fill_ring(guess);
  stage_tokens(a, place, warp, shared);
  __syncthreads();
  const Span span = *(const Span *)(shared + SPAN);
  if (span.first != guess.first || span.length != guess.length) {
    await_copies<0>();
    fill_ring(span);
  }

  Running running;
  const u32 tiles = span.tiles(a);
#pragma unroll 1
  for (u32 tile = worker, stage = 0; tile < tiles + APPENDS;
       tile += workers, stage = (stage + 1) % STAGES) {
    const bool is_new = APPENDS && tile == tiles;
    await_copies<STAGES - 1>();
    __syncwarp();
    running.add_tile(a, shared + QUERY_TILE,
                     is_new ? shared + NEW_TILES : ring + stage * 2 * TILE_BYTES, span.first,
                     place.top, is_new ? span.first : span.begin() + tile * TILE,
                     is_new ? min(span.length, span.first + u32(QUERIES)) : span.end(a));
    __syncwarp();
    fetch(span, stage, tile + STAGES * workers);
  }
  running.put_down((float *)ring);
  __syncthreads();
  finish(a, place, shared);
}
