// A stable counting sort in one block. Each warp takes one stretch of the keys.
#include "warp_scan.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS) group(const __grid_constant__ Args a) {
  constexpr int OWN = GROUPS / 32 + 1, AHEAD = 4;
  __shared__ u32 counts[WARPS][GROUPS], starts[GROUPS];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 stretch = (SIZE + 32 * WARPS - 1) / (32 * WARPS) * 32;
  const u32 first = warp * stretch, end = min(first + stretch, u32(SIZE));
  for (u32 key = lane; key < GROUPS; key += 32) counts[warp][key] = 0;
  __syncwarp();
  start_next();
  await_inputs();
#pragma unroll AHEAD
  for (u32 at = first + lane; at < end; at += 32) atomicAdd(&counts[warp][KEYS[at]], 1);
  __syncthreads();

  for (u32 key = threadIdx.x; key < GROUPS; key += 32 * WARPS) {
    u32 before = 0;
    EACH (each, WARPS) {
      const u32 count = counts[each][key];
      counts[each][key] = before, before += count;
    }
    starts[key] = before;
  }
  __syncthreads();
  if (!warp) {
    u32 totals[OWN], own = 0;
    EACH (i, OWN) own += totals[i] = lane * OWN + i < GROUPS ? starts[lane * OWN + i] : 0;
    u32 before = warp_sum_before(own);
    EACH (i, OWN) {
      if (lane * OWN + i < GROUPS) starts[lane * OWN + i] = before;
      if (lane * OWN + i <= GROUPS) BOUNDS[lane * OWN + i] = before;
      before += totals[i];
    }
  }
  __syncthreads();

  for (u32 at = first + lane; at - lane < end; at += 32) {
    const u32 key = at < end ? KEYS[at] : GROUPS, peers = __match_any_sync(~0u, key);
    const u32 earlier = __popc(peers & ((1u << lane) - 1));
    const u32 place = at < end ? starts[key] + counts[warp][key] + earlier : 0;
    __syncwarp();
    if (at < end) {
      if (!earlier) counts[warp][key] += __popc(peers);
      SORTED[place] = key, SOURCES[place] = at, PLACES[at] = place;
    }
    __syncwarp();
  }
}
