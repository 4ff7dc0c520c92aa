// The course of a thin layer. A warp holds its steps of SPAN rounds of the input in registers, and
// multiplies those steps of every GROUPS-th tile of the block. A norm's factor applies to the sums,
// so the input is read only once.
#pragma once
#include "thin_ring.cuh"

// What the warps of each part of the depth have added up, by the row of the input.
struct Sums {
  float products[SPLIT][ROWS][16 * TILES + 4], squares[SPLIT][ROWS];

  template <class Part>
  static __forceinline__ float total(Part part) {
    float sums[4];
    EACH (i, SPLIT) sums[i % 4] = i < 4 ? part(i) : sums[i % 4] + part(i);
    EACH (i, SPLIT < 4 ? SPLIT - 1 : 3) sums[0] += sums[i + 1];
    return sums[0];
  }

  __forceinline__ float result(const Args &a, u32 row, u32 weight_row) const {
    const float product = total([&](int i) { return products[i][row][weight_row]; });
    if (!NORMED) return product;
    return product * rsqrtf(fmaf(total([&](int i) { return squares[i][row]; }), 1.f / K, EPSILON));
  }
};

// The results that a thread finishes.
struct Outputs {
  static constexpr int WIDTH = TILES * TILE_OUTPUTS, COUNT = (ROWS * WIDTH + THREADS - 1) / THREADS;
  // So many have their bias and addend in registers beforehand.
  static constexpr int HELD = COUNT <= 4 ? COUNT : 0;
  const Args &a;
  float biases[HELD + 1][1] = {}, addends[HELD + 1][1] = {};

  template <class Visit>
  __forceinline__ void each(Visit visit) {
#pragma unroll(HELD ? HELD : 2)
    for (int i = 0; i < COUNT; i++) {
      const u32 place = threadIdx.x + i * THREADS, row = place / WIDTH;
      const u32 tile = place % WIDTH / TILE_OUTPUTS, output = place % TILE_OUTPUTS;
      const Index column = first_output(tile) + output;
      if (row < (ROWS > 1 ? M : 1) && column < N)
        visit(HELD ? i : 0, row, column, 16 * tile + output);
    }
  }

  __forceinline__ void read_biases() {
    if (HELD) each([&](int i, u32, Index column, u32) { read_bias(a, column, biases[i]); });
  }

  __forceinline__ void read_addends() {
    if (HELD)
      each([&](int i, u32 row, Index column, u32) { read_addend(a, row, column, addends[i]); });
  }

  __forceinline__ void finish(const Sums &sums) {
    each([&](int i, u32 row, Index column, u32 weight_row) {
      if (!HELD) read_bias(a, column, biases[i]), read_addend(a, row, column, addends[i]);
      float result[1] = {sums.result(a, row, weight_row) + biases[i][0]};
#if GATED
      const float x = result[0], y = sums.result(a, row, weight_row + 8);
      result[0] = GATING;
#endif
      result[0] += addends[i][0];
      write(a, row, column, result);
    });
  }
};

// WIDTH neighbours of the input or the gains, by `read(group of LANES, out)`. Zeros from K on.
template <int WIDTH, class Read>
__forceinline__ void read_fields(float (&out)[WIDTH], u32 first, Read read) {
  EACH (part, WIDTH / LANES) {
    const u32 at = first + part * LANES;
    const bool is_inside = K % (SPAN * SPLIT * STEP_FIELDS) == 0 || at < K;
    float lanes[LANES];
    read((is_inside ? at : 0) / LANES, lanes);
    EACH (e, LANES) out[part * LANES + e] = is_inside ? lanes[e] : 0;
  }
}

template <int WIDTH>
__forceinline__ void read_inputs(const Args &a, float (&out)[WIDTH], u32 row, u32 first) {
  read_fields(out, first, [&](u32 at, float(&lanes)[LANES]) { read_input(a, row, at, lanes); });
}

template <int WIDTH>
__forceinline__ void read_gains(const Args &a, float (&out)[WIDTH], u32 first) {
  read_fields(out, first, [&](u32 at, float(&lanes)[LANES]) { read_gain(a, at, lanes); });
}

// Together the blocks bring the gains to L2. One warp of each calls it.
__forceinline__ void warm_gains(const Args &a, Sums &sums) {
  float gains[LANES];
  read_gain(a, (blockIdx.x * 32 + threadIdx.x) * (32 / LANES) % (K / LANES), gains);
  // The load would be dropped without this write, which is to padding.
  if (gains[0] != gains[0]) sums.products[0][0][16 * TILES] = 0;
}

// As `await_inputs`, but the next kernel does not start yet.
__forceinline__ void await_only() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// `Inputs` is a warp's share of the input, with SCRATCH_BYTES of shared memory:
//   anticipate(step)    comes before the input is there, and reads all gains if HOLDS_GAINS;
//   take(step, note)    reads SPAN steps, SPLIT apart, and calls note(row, its squares so far);
//   multiply(i, item, step, adds, place)    stores the products of the i-th of them in
//                                           place(row, row of the tile), or adds them there.
template <class Inputs>
__forceinline__ void run_layer(const Args &a) {
  extern __shared__ __align__(128) char shared[];
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const u32 part = warp % SPLIT, group = GROUPS > 1 ? warp / SPLIT : 0;
  Sums &sums = *(Sums *)(shared + Ring::BYTES + WARPS * Inputs::SCRATCH_BYTES);
  Inputs inputs{a, shared + Ring::BYTES + warp * Inputs::SCRATCH_BYTES};
  Ring ring{a, shared, warp};
  Outputs outputs{a};

  if (!FETCHERS) start_next();
  ring.open();
  if (!CONSTANT_WEIGHTS) await_only();
#if FETCHERS
  if (warp >= WARPS) return ring.stream();
#else
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES; stage++) ring.fetch(stage, stage);
#endif
  inputs.anticipate(part);
  if (NORMED && !Inputs::HOLDS_GAINS && !warp) warm_gains(a, sums);
  outputs.read_biases();
  Item item;
  if (PIECES == 1) item = ring.read(0, 0);
  if (CONSTANT_WEIGHTS) await_only();
  outputs.read_addends();

#pragma unroll 1
  for (u32 first = 0; first < ROUNDS; first += SPAN) {
    inputs.take(first * SPLIT + part, [&](u32 row, float sum) {
      if (!group) sums.squares[part][row] = sum;
    });
#pragma unroll 1
    for (u32 turn = 0; turn < TURNS; turn++)
      EACH (i, SPAN) {
        const u32 round = first + i, step = round * SPLIT + part, tile = turn * GROUPS + group;
        if (ROUNDS % SPAN && round >= ROUNDS) break;
        if (PIECES > 1) item = ring.read(round, turn);
        if ((STEPS % SPLIT == 0 || step < STEPS) && (TILES % GROUPS == 0 || tile < TILES))
          inputs.multiply(i, item, step, round, [&](u32 row, u32 weight_row) -> float & {
            return sums.products[part][row][16 * tile + weight_row];
          });
        ring.release();
      }
  }
  asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");  // without the fetchers
  outputs.finish(sums);
}
