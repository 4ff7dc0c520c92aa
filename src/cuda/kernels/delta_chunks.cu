// The part of the chunked delta rule that goes from chunk to chunk, for 64 values of a state. Warps
// have three roles:
//
// - Four carriers hold the state, transposed, as float32 sums. Each product's result is the next
//   one's left operand, so nothing passes between them. They do only what the next state needs.
// - Four answerers turn the carriers' operands into outputs.
// - A server for each stage of shared memory fills it, and writes out the outputs that have taken
//   the place of its values.
//
// A state that ends up not finite is computed again token by token, with its outputs. Only so does
// an infinity leave the tokens before it alone; and `delta_terms` asks for it with a gate of NaN.
#include "delta_chunk.cuh"
#include "delta_steps.cuh"

constexpr int GROUP = THREADS, WIDTH = 64;

// Named barriers that some warps only arrive at would do, but racecheck then loses track of others.
struct Barrier {
  u64 word;

  __forceinline__ u32 address() const { return shared_address(&word); }
  __forceinline__ void arrive() { barrier_arrive(address()); }

  __forceinline__ void wait(u32 round) const {
#if IS_HOPPER
    barrier_wait(address(), round);
#else
    asm volatile(
        "{\n.reg .pred done;\nagain:\nmbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address()),
        "r"(round & 1)
        : "memory");
#endif
  }
};

struct alignas(1024) Stage {
  Vectors vectors;
  Square values;
  Terms terms;
  float most_value;          // the largest size among the values
  Barrier filled, finished;  // a phase for each chunk
  Barrier closed;            // its server has written all outputs
};
static_assert(sizeof(Stage) == STAGE_BYTES);

// From each carrier's thread to the same one among the answerers.
struct Handover {
  uint4 rows[PANELS + 1][STEPS][GROUP];  // of the state, then of the updates
  float units[GROUP];

  __forceinline__ void put(int place, const Rows &from) {
    EACH (i, STEPS) rows[place][i][threadIdx.x] = {from[i][0], from[i][1], from[i][2], from[i][3]};
  }

  __forceinline__ void get(int place, Rows &to) const {
    EACH (i, STEPS) {
      const uint4 own = rows[place][i][threadIdx.x - GROUP];
      to[i][0] = own.x, to[i][1] = own.y, to[i][2] = own.z, to[i][3] = own.w;
    }
  }
};

struct Shared {
  Stage stages[STAGES];
  Handover handover;
};
static_assert(sizeof(Handover) == HANDOVER_BYTES && sizeof(steps::Tile) <= sizeof(Handover));

struct Meeting {
  int name, threads;

  __forceinline__ void wait() const { sync_threads(name, threads); }

  // Waits, and says whether any thread has given true.
  __forceinline__ bool any(u32 vote) const {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\nbar.red.or.pred p, %1, %2, p;\n"
        "selp.u32 %0, 1, 0, p;\n}"
        : "+r"(vote)
        : "r"(name), "r"(threads)
        : "memory");
    return vote;
  }
};

// Twice in each chunk. It also says that what was handed over the time before has been read.
__forceinline__ Meeting handed() { return {1, 2 * GROUP}; }
__forceinline__ Meeting carriers() { return {2, GROUP}; }

// Where a chunk is among the stages.
struct Turn {
  int stage = 0, round = 0;

  __forceinline__ Turn next() const {
    return stage + 1 < STAGES ? Turn{stage + 1, round} : Turn{0, round + 1};
  }

  __forceinline__ Stage &await_stage(Shared &shared) const {
    shared.stages[stage].filled.wait(round);
    return shared.stages[stage];
  }
};

__forceinline__ int member() { return threadIdx.x % GROUP; }

struct Place : StatePart {
  Index first, count, chunks;

  __forceinline__ Place(const Args &a)
      : StatePart(WIDTH),
        first(first_token(a, sequence)),
        count(first_token(a, sequence + 1) - first),
        chunks((count + CHUNK - 1) / CHUNK) {}
};

// ---- Servers

template <class Record>
__forceinline__ void start_copy(Stage &stage, Record &to, const Record *from) {
#if IS_HOPPER
  if (!is_elected()) return;
  barrier_expect(stage.filled.address(), sizeof to);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&to)),
      "l"(from), "n"(sizeof to), "r"(stage.filled.address())
      : "memory");
#else
  for (int byte = threadIdx.x % 32 * 16; byte < sizeof to; byte += 512)
    copy_async(shared_address(&to) + byte, reinterpret_cast<const u8 *>(from) + byte, true);
  commit_copies();
#endif
}

__forceinline__ float largest_size(const uint4 (&pieces)[16]) {
  u32 most[2] = {};
  EACH (i, 64) {
    const u32 pair = bit_cast<Lanes<u32, 4>>(pieces[i / 4]).lanes[i % 4];
    most[i % 2] = __vmaxs2(most[i % 2], pair & 0x7fff7fff);
  }
  const u32 both = __vmaxs2(most[0], most[1]);
  return widen(T{u16(__reduce_max_sync(~0u, max(both & 0xffff, both >> 16)))});
}

// Rows past the sequence's end repeat its last one, which no term lets through.
__forceinline__ void serve(const Args &a, const Place &at, Stage &stage, int number) {
  const int top = threadIdx.x % 32 / 8, piece = threadIdx.x % 8, group = at.left / 8 + piece;
  const Index slots = FIRST_TOKEN / CHUNK + first_slot<CHUNK>(a, at.sequence);
  for (Index chunk = number; chunk < at.chunks + STAGES; chunk += STAGES) {
    const bool fills = chunk < at.chunks, empties = chunk >= STAGES;
    uint4 pieces[16];
    const u64 slot = slots + chunk;
    const auto vectors = reinterpret_cast<const Vectors *>(ALL_VECTORS) + slot * KEY_HEADS +
                         at.head / (HEADS / KEY_HEADS);
    const auto terms = reinterpret_cast<const Terms *>(ALL_TERMS) + slot * HEADS + at.head;
    const auto start_copies = [&] {
      start_copy(stage, stage.vectors, vectors);
      start_copy(stage, stage.terms, terms);
    };
    if (fills && !empties) start_copies();
#if IS_HOPPER
    if (fills && empties && is_elected()) {
      prefetch_to_l2(vectors, sizeof(Vectors));
      prefetch_to_l2(terms, sizeof(Terms));
    }
#endif
    float most = 0;
    if (fills) {
      EACH (i, 16) {
        float x[8];
        read_values(a, at.first + min(chunk * CHUNK + top + 4 * i, at.count - 1), at.head,
                    min(group, VALUE_SIZE / 8 - 1), x);
        pieces[i] = pack_piece<T>(x);
      }
      most = largest_size(pieces);
    }
    if (empties) {
      stage.finished.wait(chunk / STAGES - 1);
      if (fills) start_copies();
      const Index row = (chunk - STAGES) * CHUNK + top;
      T *const to = OUTPUT + (u64(at.first + row) * HEADS + at.head) * VALUE_SIZE + 8 * group;
      EACH (i, 16)
        if (row + 4 * i < at.count && group < VALUE_SIZE / 8)
          *reinterpret_cast<uint4 *>(to + 4 * i * HEADS * VALUE_SIZE) =
              stage.values.at(top + 4 * i, piece);
    }
    if (!fills) break;
    EACH (i, 16) stage.values.at(top + 4 * i, piece) = pieces[i];
    if (threadIdx.x % 32 == 0) stage.most_value = most;
    if (!IS_HOPPER) await_copies<0>();
    stage.filled.arrive();
  }
  stage.closed.arrive();
}

// ---- Carriers

// A warp's 16 values of the state, times 2 to the `shift`.
struct State {
  // The largest element of state and values stays near 2 to the AIM. Updates can be 460 times that.
  static constexpr int AIM = 5, MOST_SHIFT = 60;
  Sums sums[PANELS];
  int shift = 0;

  template <class Visit>
  __forceinline__ void each(const Place &at, Visit visit) {
    EACH (i, 32 * PANELS) {
      const int key = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const int value = at.left + threadIdx.x / 32 * 16 + i / 2 % 2 * 8 + threadIdx.x % 32 / 4;
      visit(sums[i / 32][i % 32], at.element(key, value),
            (KEY_SIZE % 64 == 0 || key < KEY_SIZE) && (VALUE_SIZE % 64 == 0 || value < VALUE_SIZE));
    }
  }

  __forceinline__ void multiply(float factor) {
    EACH (i, 32 * PANELS) sums[i / 32][i % 32] *= factor;
  }

  __forceinline__ bool is_finite() const {
    float zeros[4] = {};
    EACH (i, 32 * PANELS) zeros[i % 4] = fmaf(sums[i / 32][i % 32], 0, zeros[i % 4]);
    return zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0;
  }

  __forceinline__ int best_shift(float most_value) const {
    float most[4] = {};
    EACH (i, 32 * PANELS) {
      const float x = sums[i / 32][i % 32];
      most[i % 4] = fmaxf(most[i % 4], fabsf(x));
    }
    const float own = fmaxf(fmaxf(most[0], most[1]), fmaxf(most[2], most[3]));
    const int size = exponent(__uint_as_float(__reduce_max_sync(~0u, __float_as_uint(own))));
    return max(-126, min(MOST_SHIFT, AIM - max(size - shift, exponent(most_value))));
  }

  // Says whether the shift has changed, which is rare.
  __forceinline__ bool fit(float most_value) {
    const int best = best_shift(most_value);
    if (best - shift >= -1 && best - shift <= 3) return false;
    multiply(power_of_two(-shift));
    multiply(power_of_two(shift = best));
    return true;
  }
};

__forceinline__ u32 values_address(const Stage &stage, int step) {
  return block_address<false>(stage.values, step, member() / 32);
}

__forceinline__ void weigh_values(const Stage &stage, const State &state, Sums &out) {
  Rows values;
  EACH (step, STEPS) load_transposed(values[step], values_address(stage, step));
  const auto weights = stage.terms.of_value.own();
  const float unit = power_of_two(state.shift);
  EACH (i, 32) out[i] = weights[i] * unit * widen(T{u16(values[i / 8][i / 2 % 4] >> i % 2 * 16)});
}

// The order gives each wait something else to do.
__forceinline__ void carry_chunk(const Stage &stage, State &state, Handover &handover) {
  const Terms &terms = stage.terms;
  Rows past[PANELS], rows, written;
  Sums updates, wanted;
  const float gate = terms.gate;
  const float most = stage.most_value * fmaxf(terms.most_of_value[0], terms.most_of_value[1]);
  weigh_values(stage, state, wanted);
  if (state.fit(most)) weigh_values(stage, state, wanted);
  EACH (panel, PANELS) pack_rows(past[panel], state.sums[panel]);
#if HAS_BETA
  const auto of_recalled = terms.of_recalled.own();
  begin_products<PANELS>(past);
  EACH (panel, PANELS) start_product(updates, past[panel], stage.vectors.keys[panel], panel);
  commit_products();
#endif
  state.multiply(gate);
  EACH (panel, PANELS) settle(state.sums[panel]);
  EACH (panel, PANELS) handover.put(panel, past[panel]);
  handover.units[member()] = power_of_two(-state.shift);
  handed().wait();
#if HAS_BETA
  await_products<0>(updates);
  EACH (i, 32) wanted[i] -= of_recalled[i] * updates[i];
  pack_rows(rows, wanted);
  begin_products<1>(&rows);
  start_product(updates, rows, terms.solver, false);
  commit_products();
#else
  EACH (i, 32) updates[i] = wanted[i];
#endif
  const auto to_end = terms.to_end.own();
  await_products<0>(updates);
  EACH (i, 32) wanted[i] = to_end[i] * updates[i];
  pack_rows(written, wanted);
  begin_products<1>(&written);
  EACH (panel, PANELS)
    start_product<true>(state.sums[panel], written, stage.vectors.keys[panel], true);
  commit_products();
  pack_rows(rows, updates);
  handover.put(PANELS, rows);
  handed().wait();
  await_products<0>(state.sums[0]);
  settle(state.sums[PANELS - 1]);
}

__forceinline__ const float *past_state(const Args &a) { return FIRST_TOKEN ? NEW_STATE : STATE; }

// Says whether the state is finite. If not, it has not been written.
__forceinline__ bool carry(const Args &a, const Place &at, Shared &shared) {
  State state;
  const float *const past = past_state(a);
  state.each(at, [&](float &x, Index element, bool is_real) { x = is_real ? past[element] : 0; });
  Turn turn;
#pragma unroll 1
  for (Index left = at.chunks; left; left--, turn = turn.next()) {
    carry_chunk(turn.await_stage(shared), state, shared.handover);
    shared.stages[turn.stage].finished.arrive();
  }
  state.multiply(power_of_two(-state.shift));
  if (carriers().any(!state.is_finite())) return false;
  state.each(at, [&](float &x, Index element, bool is_real) {
    if (is_real) NEW_STATE[element] = x;
  });
  return true;
}

__forceinline__ void carry_by_tokens(const Args &a, const Place &at, steps::Tile &tile) {
  const auto meet = [] { carriers().wait(); };
#pragma unroll 1
  for (StatePart part = at; part.left < min(at.left + WIDTH, VALUE_SIZE);
       part.left += steps::WIDTH) {
    steps::State state = {part};
    state.read(past_state(a));
    steps::take_all(a, state, tile, at.first, at.count, meet);
    state.write(a);
    meet();
  }
}

// ---- Answerers

__forceinline__ void put_outputs(Stage &stage, const Sums &outputs) {
  Rows rows;
  pack_rows<T>(rows, outputs);
  EACH (step, STEPS) {
#if IS_HOPPER
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                     values_address(stage, step)),
                 "r"(rows[step][0]), "r"(rows[step][1]), "r"(rows[step][2]), "r"(rows[step][3])
                 : "memory");
#else
    EACH (i, 4) {
      asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(rows[step][i]));
      stage.values.at<u32>(16 * step + i / 2 * 8 + threadIdx.x % 32 / 4, member() / 32 * 2 + i % 2,
                           threadIdx.x % 4) = rows[step][i];
    }
#endif
  }
}

__forceinline__ void answer_chunk(Stage &stage, const Handover &handover) {
  Rows past[PANELS], updates;
  Sums outputs;
  EACH (panel, PANELS) handover.get(panel, past[panel]);
  const float unit = handover.units[member()];
  begin_products<PANELS>(past);
  EACH (panel, PANELS) start_product(outputs, past[panel], stage.vectors.queries[panel], panel);
  commit_products();
  const auto so_far = stage.terms.so_far.own(), of_output = stage.terms.of_output.own();
  await_products<0>(outputs);
  EACH (i, 32) outputs[i] *= so_far[i];
  settle(outputs);
  handed().wait();
  handover.get(PANELS, updates);
  begin_products<1>(&updates);
  start_product(outputs, updates, stage.terms.mixer, true);
  commit_products();
  await_products<0>(outputs);
  EACH (i, 32) outputs[i] *= of_output[i] * unit;
  put_outputs(stage, outputs);
}

__forceinline__ void answer(const Place &at, Shared &shared) {
  Turn turn;
#pragma unroll 1
  for (Index left = at.chunks; left; left--, turn = turn.next()) {
    handed().wait();
    answer_chunk(turn.await_stage(shared), shared.handover);
    shared.stages[turn.stage].finished.arrive();
  }
}

// All four warps of a role call this. A thread starts with 168.
template <int COUNT>
__forceinline__ void set_registers() {
#if IS_HOPPER
  if constexpr (COUNT > 168) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  if constexpr (COUNT < 168) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}

extern "C" __global__ void __launch_bounds__(3 * GROUP, 1)
    delta_chunks(const __grid_constant__ Args a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared &shared = *reinterpret_cast<Shared *>(memory);
  if (threadIdx.x < STAGES) {
    barrier_init(shared.stages[threadIdx.x].filled.address(), 32 + 2 * IS_HOPPER);
    barrier_init(shared.stages[threadIdx.x].finished.address(), 2 * GROUP);
    barrier_init(shared.stages[threadIdx.x].closed.address(), 32);
  }
  if constexpr (IS_HOPPER) publish_shared();
  __syncthreads();
  await_inputs();
  const Place at(a);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < 4) {
    set_registers<240>();
    if (carry(a, at, shared)) return;
    EACH (stage, STAGES) shared.stages[stage].closed.wait(0);
    carry_by_tokens(a, at, *reinterpret_cast<steps::Tile *>(&shared.handover));
  } else if (warp < 8) {
    set_registers<120>();
    answer(at, shared);
  } else {
    set_registers<144>();
    if (warp - 8 < STAGES) serve(a, at, shared.stages[warp - 8], warp - 8);
  }
}
