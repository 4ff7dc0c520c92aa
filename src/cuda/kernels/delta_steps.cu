// The gated delta rule for short sequences, and for all that do not go in chunks.
#include "await.cuh"
#include "delta_steps.cuh"
#include "prefetch.cuh"

using namespace steps;

// Each warp reads one kind of input, which shortens the longest path.
__forceinline__ void take_single(const Args &a, State &state, Tile &tile, Index first) {
  EACH (warp, 4) {
    if (warp != threadIdx.x / 32) continue;
    Token token;
    token.read(a, state.at, first, 1 << warp);
    token.share(a, tile, team() % 2, 1 << warp);
  }
  __syncthreads();
  take_token(a, state, tile, 0, first, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS) delta_steps(const __grid_constant__ Args a) {
  __shared__ Tile tile;
  const StatePart at(WIDTH);
  State state = {at};
  state.each_run([&](Index element, auto) { prefetch(STATE + element); });
  await_inputs_after(a, at.sequence | at.head);

  state.read(STATE);
  const Index first = first_token(a, at.sequence);
  Index count = IS_SINGLE ? 1 : first_token(a, at.sequence + 1) - first;
  if (ONLY_CAPTURES) count = min(count, Index(CAPTURED));
  if constexpr (IS_SINGLE) {
    take_single(a, state, tile, first);
  } else {
    take_all(a, state, tile, first, count, [] { __syncthreads(); });
  }
  if (!ONLY_CAPTURES && !IS_SINGLE) state.write(a);
  for (Index slot = count; slot < CAPTURED; slot++) capture(a, state, slot, {0, 0, 0, 0});
}
