// Running sums within a warp.
#pragma once

// The sum over the lanes before this one.
__forceinline__ u32 warp_sum_before(u32 own) {
  u32 sum = own;
  EACH (i, 5) {
    const u32 earlier = __shfl_up_sync(~0u, sum, 1 << i);
    if (threadIdx.x % 32 >= 1 << i) sum += earlier;
  }
  return sum - own;
}
