// Attention of a few queries to a cache, which it also appends to. A block takes 16 rows of
// (query, head) that share a key head. The warps of all blocks along x take turns at the tiles of
// 16 keys, each through its own ring. The new keys never leave the chip: they are one more tile.
#include "attend_merge.cuh"
#include "mma.cuh"
#include "prefetch.cuh"
#if CLUSTER
#include "hopper.cuh"
#endif

constexpr int THREADS = 32 * WARPS, GROUP = HEADS / KEY_HEADS, TILE = 16;
constexpr int ROW_CHUNKS = SIZE * sizeof(T) / 16, STRIDE = 16 * ROW_CHUNKS + 16;
constexpr int TILE_BYTES = TILE * STRIDE, RING_BYTES = STAGES * 2 * TILE_BYTES;
constexpr int QUERY_TILE = 0, NEW_TILES = TILE_BYTES, RINGS = (APPENDS ? 3 : 1) * TILE_BYTES;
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

__forceinline__ void prefetch_tile(const Args &a, const Place &place, Span span, u32 tile) {
#ifndef TABLE
  if (tile >= span.tiles(a)) return;
  const u32 start = span.begin() + tile * TILE,
            chunks = min(TILE, span.end(a) - start) * ROW_CHUNKS;
  const uint4 *rows = (const uint4 *)(threadIdx.x % 2 ? KEYS : VALUES) + place.in_cache(a, start);
  for (u32 chunk = threadIdx.x % 32 / 2 * 8; chunk < chunks; chunk += 128) prefetch(rows + chunk);
#endif
}

constexpr int row_threads() {
  int threads = 2;
  while (threads * 8 < SIZE) threads *= 2;
  return threads;
}

// The threads of a row call this together. `raw` is the head before its gain and rotation.
__forceinline__ void normalise(float (&x)[8], const float (&raw)[8], bool is_inside,
                               float epsilon) {
  float sum = 0;
  EACH (e, 8) sum += is_inside ? raw[e] * raw[e] : 0;
  const float inverse = rsqrtf(fmaf(warp_combine<row_threads()>(sum, Sum()), 1.f / SIZE, epsilon));
  EACH (e, 8) x[e] *= inverse;
}

__forceinline__ Lanes<T, 8> narrow(const float (&x)[8]) {
  Lanes<T, 8> lanes;
  EACH (e, 8) lanes.lanes[e] = convert<T>(x[e]);
  return lanes;
}

// Rows that do not exist repeat the last, so that all loads go out together.
__forceinline__ void stage_tokens(const Args &a, const Place &place, Span span, char *shared) {
  const bool is_inside = threadIdx.x % row_threads() < SIZE / 8;
  const u32 group = is_inside ? threadIdx.x % row_threads() : 0;
#pragma unroll 1
  for (u32 own = threadIdx.x / row_threads(); own < TILE; own += THREADS / row_threads()) {
    const Index row = place.row(a, min(own, u32(QUERIES * GROUP - 1 - place.top)));
    float query[8], raw[8];
    read_query(a, row, group, query);
#if APPENDS
    const Index token = place.entry * QUERIES + min(own, u32(QUERIES - 1));
    float key[8], value[8];
    read_key(a, token * KEY_HEADS + place.key_head, group, key);
    read_value(a, token * KEY_HEADS + place.key_head, group, value);
#endif
#ifdef QUERY_EPSILON
    read_raw_query(a, row, group, raw);
    normalise(query, raw, is_inside, QUERY_EPSILON);
#endif
#ifdef KEY_EPSILON
    read_raw_key(a, token * KEY_HEADS + place.key_head, group, raw);
    normalise(key, raw, is_inside, KEY_EPSILON);
#endif
    if (!is_inside) continue;
    store((T *)(shared + QUERY_TILE + own * STRIDE), group, narrow(query));
#if APPENDS
    const bool is_real = own < QUERIES && span.first + own < span.length;
    store((T *)(shared + NEW_TILES + own * STRIDE), group, narrow(key));
    store((T *)(shared + NEW_TILES + TILE_BYTES + own * STRIDE), group,
          is_real ? narrow(value) : Lanes<T, 8>{});
    if (own < QUERIES && !blockIdx.x && !place.top) {
      const u64 at = place.in_cache(a, span.first + own);
      store((T *)((uint4 *)KEYS + at), group, narrow(key));
      store((T *)((uint4 *)VALUES + at), group, narrow(value));
    }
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

// The warps' results lie in their rings. In a cluster each block finishes a share of the Parts.
__forceinline__ void finish(const Args &a, const Place &place, char *shared) {
  const u32 items = min(TILE, u32(QUERIES * GROUP - place.top)) * ROW_PARTS;
#if CLUSTER
  Part *inbox = (Part *)(shared + RINGS + WARPS * RING_BYTES);
  cluster_wait();
#endif
#pragma unroll 1
  for (u32 item = threadIdx.x; item < items; item += THREADS) {
    const Part part = merge<WARPS>([&](int warp) {
      const float *row =
          (const float *)(shared + RINGS + warp * RING_BYTES) + item / ROW_PARTS * RESULT_STRIDE;
      const auto ends = load<2>(row + SIZE, 0);
      const Lanes<float, 4> own = load<4>(row, item % ROW_PARTS);
      return Part{
          {own.lanes[0], own.lanes[1], own.lanes[2], own.lanes[3]}, ends.lanes[0], ends.lanes[1]};
    });
#if CLUSTER
    in_block(inbox, item % CLUSTER)[item - item % CLUSTER + blockIdx.x] = part;
#else
    const Index row = place.row(a, item / ROW_PARTS);
    if (gridDim.x == 1)
      write_part(a, part, row, item % ROW_PARTS);
    else
      ((Part *)PARTS)[(u64(row) * ROW_PARTS + item % ROW_PARTS) * gridDim.x + blockIdx.x] = part;
#endif
  }
#if CLUSTER
  cluster_sync();
  const u32 item = threadIdx.x * CLUSTER + blockIdx.x;
  if (item < items)
    write_part(a, merge<CLUSTER>([&](int i) { return inbox[threadIdx.x * CLUSTER + i]; }),
               place.row(a, item / ROW_PARTS), item % ROW_PARTS);
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) attend_few(const __grid_constant__ Args a) {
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
#if CLUSTER
  cluster_arrive();
#endif
  if (STARTS_NEXT) start_next();

  // The lengths were mostly written long before, so the cache need not wait for them.
  const Span guess(a, place.entry);
  EACH (stage, STAGES) prefetch_tile(a, place, guess, worker + stage * workers);
  await_inputs();
  const Span span(a, place.entry);
  fill_ring(guess);
  stage_tokens(a, place, span, shared);
  if (span.first != guess.first || span.length != guess.length) {
    await_copies<0>();
    fill_ring(span);
  }
  __syncthreads();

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
