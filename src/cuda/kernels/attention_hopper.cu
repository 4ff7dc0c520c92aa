// Flash attention in half precision for long sequences, by Hopper's warpgroup products. Tiles of
// keys pass through a ring in shared memory. The blocks of a cluster take tiles in turn and merge
// their sums. With a causal mask, a cluster along z evens out two tiles of queries instead: the
// second block takes the last keys of the longer one, and then all of the shorter one.
//
// The warpgroups of a block start their products one after another, so that some weigh their scores
// while the others' products run.
#include "attention_groups.cuh"

constexpr int ROWS = 16 * WARPS, GROUPS = WARPS / 4, AHEAD = STAGES - 2;
static_assert(TILE <= 64 && AHEAD >= 2);

using QueryTile = Tile<Query, ROWS>;

// A mask that is the same for all queries. A lane holds two of a tile's keys.
struct KeyMask {
  float added[2] = {};

  __forceinline__ void read(const Args &a, const Place<ROWS> &at, Index first) {
    EACH (i, MASKED && MASK_BY_KEY ? 2 / MASK_LANES : 0) {
      const Index group =
          min((first + threadIdx.x % 32 * 2 + i) / MASK_LANES, KEYS / MASK_LANES - 1);
      float mask[MASK_LANES];
      read_mask(a, MASK_AT(at.batch, at.head, 0, group), mask);
      EACH (c, MASK_LANES) added[i + c] = mask[c];
    }
  }

  // Where the keys before `end` end without their padding of -inf.
  static __forceinline__ Index trim(const Args &a, const Place<ROWS> &at, Index end) {
    u32 last = 0;
#pragma unroll 1
    for (Index first = 0; first < end; first += 8 * 64) {
      KeyMask masks[8];
      EACH (i, 8) masks[i].read(a, at, first + 64 * i);
      EACH (i, 8)
        if (masks[i].added[0] != -INFINITY || masks[i].added[1] != -INFINITY)
          last = first + 64 * (i + 1);
    }
    return min(end, Index(__reduce_max_sync(~0u, last)));
  }

  __forceinline__ void apply(const Args &a, Scores &scores) const {
    if (__all_sync(~0u, added[0] == 0 && added[1] == 0)) {
      EACH (i, 4 * KEY_BLOCKS) scores[i / 4][i % 4] *= SCALE * MASK_UNIT;
      return;
    }
    EACH (j, KEY_BLOCKS)
      EACH (c, 2) {
        const float mask = __shfl_sync(~0u, in_mask_unit(added[c]), 4 * j + threadIdx.x % 4);
        EACH (half, 2) scores[j][2 * half + c] = masked(a, scores[j][2 * half + c], true, mask);
      }
  }
};

__forceinline__ void apply_masks(const Args &a, const Place<ROWS> &at, Index first,
                                 const KeyMask &key_mask, Scores &scores) {
  if (MASKED && MASK_BY_KEY) key_mask.apply(a, scores);
  if (MASKED && !MASK_BY_KEY) {
    Masks<KEY_BLOCKS> masks;
    masks.read(a, at, first);
    masks.apply(a, scores);
  }
  confine(a, at, first, scores);
}

// ---- The end. Each warp's rows belong to one block of the cluster, to which the others send them.

struct Message {
  Lanes<float, 4> parts[COLUMN_BLOCKS + 1][32];  // each lane's sums; then its totals and bases
};

struct alignas(1024) Barriers {
  u64 turns[GROUPS], messages[WARPS];
};

__forceinline__ void send(Sums<COLUMN_BLOCKS> &sums, u32 to, u32 barrier) {
  EACH (half, 2) sums.totals()[2 * half + 1] = sums.base[half];
  EACH (n, COLUMN_BLOCKS + 1) {
    const float(&x)[4] = sums.mixed[n];
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, "
        "[%5];" ::"r"(to + 16 * (32 * n + threadIdx.x % 32)),
        "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(barrier)
        : "memory");
  }
}

__forceinline__ void merge(const Args &a, Sums<COLUMN_BLOCKS> &sums, const Message &message) {
  const auto part = [&](int n) { return load<4>(message.parts[n]->lanes, threadIdx.x % 32); };
  float own[2], other[2];
  EACH (half, 2) {
    const float sent = part(COLUMN_BLOCKS).lanes[2 * half + 1];
    const float base = LargestOrNan()(sums.base[half], sent);
    own[half] = weight(a, sums.base[half], base), other[half] = weight(a, sent, base);
    sums.base[half] = base;
  }
  EACH (n, COLUMN_BLOCKS + 1) {
    const auto x = part(n);
    EACH (i, 4) sums.mixed[n][i] = own[i / 2] * sums.mixed[n][i] + other[i / 2] * x.lanes[i];
  }
}

struct Memory {
  static constexpr u32 STAGE_BYTES = KeyTile::BYTES + ValueTile::BYTES;
  const u32 start;
  const Ones ones = {start + QueryTile::BYTES + STAGES * STAGE_BYTES};
  Barriers *const barriers = in_shared<Barriers>(ones.start + Ones::BYTES);

  // A stage holds the keys of one turn and the values of the turn before.
  __forceinline__ KeyTile keys(u32 turn) const {
    return {start + QueryTile::BYTES + turn % STAGES * STAGE_BYTES};
  }
  __forceinline__ ValueTile values(u32 turn) const { return {keys(turn).start + KeyTile::BYTES}; }

  // A block that has a second tile of queries gets no messages.
  __forceinline__ Message *messages() const { return reinterpret_cast<Message *>(barriers + 1); }
  __forceinline__ QueryTile queries(bool is_second) const {
    return {is_second ? shared_address(messages()) : start};
  }
};

// Some keys of a tile of queries. `parts` blocks have some.
struct Job {
  Place<ROWS> at;
  Index begin, end;
  u32 parts;
  bool is_second = false;

  static __forceinline__ bool is_paired() { return MAY_PAIR && gridDim.z > 1; }
  static __forceinline__ Index step() { return gridDim.y * TILE; }

  __forceinline__ Job(const Args &a, const Place<ROWS> &at)
      : at(at),
        begin(at.first_seen(a, at.top) + blockIdx.y * TILE),
        end(at.end_seen(a, at.top + ROWS - 1)),
        parts(gridDim.y) {}

  // The job for the tile at the other end. The tile in the middle has none.
  __forceinline__ Job opposite(const Args &a) const {
    Place<ROWS> other = at;
    other.take_tile(a, at.tile_count(a) - 1 - at.top / ROWS, threadIdx.x / 32);
    Job job(a, other);
    job.is_second = other.top != at.top;
    return job;
  }

  __forceinline__ void share_with(const Job &second) {
    // The turns that it takes to send the sums and to get the second job's queries and keys.
    constexpr int SETUP = Query::HAS_PIECES ? 4 : 6;
    const Index other = second.is_second ? second.end + SETUP * TILE : 0;
    const Index cut = (end + other + TILE) / (2 * TILE) * TILE;
    parts = cut < end ? 2 : 1;
    if (blockIdx.z) begin = cut;
    if (!blockIdx.z) end = min(end, cut);
  }

  // The values before the first turn are zeros.
  __forceinline__ void fetch(const Args &a, const Memory &memory, u32 turn, Index first,
                             bool is_first = false) const {
    memory.keys(turn).fill(a, at.batch, at.key_head, first, end);
    memory.values(turn).fill(a, at.batch, at.key_head, is_first ? 0 : first - step(),
                             is_first ? 0 : end);
    commit_copies();
  }

  __forceinline__ void start(const Args &a, const Memory &memory, u32 turn) const {
    EACH (i, AHEAD) fetch(a, memory, turn + i, begin + i * step(), !i);
  }

  __forceinline__ void fetch_queries(const Args &a, const Memory &memory) const {
    memory.queries(is_second).fill(a, at.batch, at.head, at.top, QUERIES);
  }
};

__forceinline__ void finish(const Args &a, const Job &job, const Memory &memory,
                            Sums<COLUMN_BLOCKS> &sums) {
  const u32 warp = own_warp(), others = job.parts - 1, rank = blockIdx.y + blockIdx.z;
  ResultTile results = {memory.start + warp * ResultTile::BYTES};
  if (others) {
    const u32 owner = warp % gridDim.y, barrier = shared_address(&memory.barriers->messages[warp]);
    Message *const inbox = memory.messages() + warp / gridDim.y * others;
    cluster_wait();
    if (owner != rank) {
      const u32 to = shared_address(inbox + rank - (rank > owner));
      return send(sums, in_block(to, owner), in_block(barrier, owner));
    }
    if (is_elected()) barrier_expect(barrier, others * sizeof(Message));
    barrier_wait(barrier, 0);
#pragma unroll 1
    for (u32 i = 0; i < others; i++) merge(a, sums, inbox[i]);
    results.start = shared_address(inbox);
  } else {
    __syncthreads();
  }
  write_rows(a, job.at, warp, sums, results);
}

// The right to start products, which goes round the warpgroups. One that has it knows that all
// copies for its turn have landed, and that all are through with the turn before the last.
struct Baton {
  u32 barriers, group;

  __forceinline__ void take(u32 turn) const {
    await_copies<AHEAD - 2>();
    publish_shared();
    barrier_wait(barriers + 8 * group, turn - !group);
  }

  __forceinline__ void pass() const {
    __syncwarp();
    if (is_elected()) barrier_arrive(barriers + 8 * ((group + 1) % GROUPS));
  }
};

// A turn mixes the values of the turn before while it weighs its own scores. One more turn mixes
// the last values. Turns are counted on from job to job.
__forceinline__ void take_turns(const Args &a, const Job &job, const Memory &memory, Baton baton,
                                KeyMask mask, u32 &turn, Sums<COLUMN_BLOCKS> &sums) {
  Weights weights = {};
#pragma unroll 1
  for (Index first = job.begin; first < job.end; first += job.step(), turn++) {
    Scores scores;
    baton.take(turn);
    start_scores(scores, memory.queries(job.is_second), 64 * baton.group, memory.keys(turn));
    start_mix<true>(sums, weights, memory.values(turn), memory.ones);
    baton.pass();
    job.fetch(a, memory, turn + AHEAD, first + AHEAD * job.step());
    await_scores<1>(scores);
    apply_masks(a, job.at, first, mask, scores);
    mask.read(a, job.at, first + job.step());
    const bool has_weight = sums.template weigh<true>(a, scores);
    // This branch, which no warp takes, keeps the assembler from moving the wait ahead of the
    // exponentials. One that only some took would have a warpgroup wait at different instructions.
    pin(flat<KEY_BLOCKS>(scores));
    if (!a.status) await_mix(sums, weights), sums.rescale();
    await_mix(sums, weights);
    sums.rescale();
    if (has_weight) {
      EACH (i, TILE / 16) round_weights(weights[i], scores + 2 * i);
    } else {
      EACH (i, TILE / 4) weights[i / 4][i % 4] = 0;
    }
  }
  baton.take(turn);
  start_mix<true>(sums, weights, memory.values(turn++), memory.ones);
  baton.pass();
  await_mix(sums, weights);
  await_copies<0>();
}

__forceinline__ void set_up(const Memory &memory) {
  if (!threadIdx.x) {
    EACH (i, GROUPS) barrier_init(shared_address(&memory.barriers->turns[i]), 4);
    EACH (i, WARPS) barrier_init(shared_address(&memory.barriers->messages[i]), 1);
  }
  memory.ones.fill();
  if (gridDim.y * gridDim.z > 1) publish_barriers(), cluster_arrive();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    attention_hopper(const __grid_constant__ Args a) {
  extern __shared__ __align__(1024) u8 shared[];
  const Memory memory = {shared_address(shared)};
  const Baton baton = {shared_address(memory.barriers->turns), u32(own_warp()) / 4};
  set_up(memory);
  const u32 tiles = Place<ROWS>::tile_count(a);
  Job job(a, Place<ROWS>(a, Job::is_paired() ? (tiles + 1) / 2 : tiles, threadIdx.x / 32));
  bool has_second = Job::is_paired() && blockIdx.z && job.opposite(a).is_second;
  const auto fetch_queries = [&] {
    job.fetch_queries(a, memory);
    if (has_second) job.opposite(a).fetch_queries(a, memory);
  };
  if (QUERIES_ARE_EARLY) fetch_queries();
  if (Job::is_paired()) job.share_with(job.opposite(a));
  await_inputs_after(a, job.at.batch | job.at.key_head | job.at.top | QUERIES_ARE_EARLY * job.end);
  if (job.at.is_padding(a)) return;

  KeyMask mask;
  mask.read(a, job.at, job.begin);
  // Queries that are computed come second, as the thread waits for them.
  if (!QUERIES_ARE_EARLY && Query::HAS_PIECES) fetch_queries();
  job.start(a, memory, 0);
  if (!QUERIES_ARE_EARLY && !Query::HAS_PIECES) fetch_queries();
  if (MASKED && MASK_BY_KEY && job.end > 3 * TILE) job.end = KeyMask::trim(a, job.at, job.end);
  for (u32 turn = 0;; job = job.opposite(a), has_second = false) {
    Sums<COLUMN_BLOCKS> sums;
    await_tiles<AHEAD - 1>();
    take_turns(a, job, memory, baton, mask, turn, sums);
    if (has_second) job.opposite(a).start(a, memory, turn);
    if (job.parts > 1 || !blockIdx.z || job.is_second) finish(a, job, memory, sums);
    if (!has_second) break;
  }
}
