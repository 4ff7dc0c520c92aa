// A thread's place in a row, which is spread over ROW_THREADS threads (a power of two up to a warp,
// or whole warps) in each of the PARTS blocks of a cluster.
#pragma once
#if PARTS > 1
#include "hopper.cuh"
#endif

struct RowThread {
  static constexpr int STRIDE = ROW_THREADS * PARTS;
  const Args &a;
  const Index first = threadIdx.x % ROW_THREADS + (PARTS > 1 ? blockIdx.y * ROW_THREADS : 0);
  const Index wanted = Index(blockIdx.x) * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  // Surplus threads repeat the last row, and store nothing.
  const Index index = min(wanted, ROWS - 1);

  // Combines the totals of the row's threads. Each `Use` has shared memory of its own.
  template <class Use, class Combine>
  __forceinline__ float gather(float total, float neutral, Combine combine) const {
    total = warp_combine<(ROW_THREADS < 32 ? ROW_THREADS : 32)>(total, combine);
    if constexpr (ROW_THREADS > 32) {
      constexpr int WARPS = (ROW_THREADS + 31) / 32;
      __shared__ __align__(16) float partials[THREADS / ROW_THREADS][WARPS];
      float(&own)[WARPS] = partials[threadIdx.x / ROW_THREADS];
      const int lane = threadIdx.x % 32;
      if (!lane) own[threadIdx.x % ROW_THREADS / 32] = total;
      __syncthreads();
      if (WARPS > 8) {
        total = warp_combine<32>(lane < WARPS ? own[lane] : neutral, combine);
      } else {
        total = own[0];
        EACH (warp, WARPS - 1) total = combine(total, own[warp + 1]);
      }
    }
#if PARTS > 1
    __shared__ float parts[PARTS];
    cluster_meet();  // a block's memory exists only once it has started
    if (threadIdx.x < PARTS) in_block(parts, threadIdx.x)[blockIdx.y] = total;
    cluster_sync();
    total = warp_combine<PARTS>(parts[threadIdx.x % PARTS], combine);
#endif
    return total;
  }
};
