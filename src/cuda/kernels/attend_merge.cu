// Puts together what the blocks of attend_few.cu left: eight neighbouring lanes for each Part.
#include "attend_merge.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) attend_merge(const __grid_constant__ Args a) {
  start_next();
  const Index wanted = (Index(blockIdx.x) * THREADS + threadIdx.x) / 8;
  const Index item = min(wanted, ITEMS - 1);
  const Part *parts = (const Part *)PARTS + u64(item) * SPLITS;
  Part all = {{}, -INFINITY};
  await_inputs();
  for (u32 first = threadIdx.x % 8; first < SPLITS; first += 32)
    all = merge<5>([&](int i) {
      return i == 4 ? all : first + 8 * i < SPLITS ? parts[first + 8 * i] : Part{{}, -INFINITY};
    });
  const float top = warp_combine<8>(all.top, Largest());
  const float share = power_of_two(all.top - base_of(top));
  all.top = top;
  all.total = warp_combine<8>(all.total * share, Sum());
  EACH (e, 4) all.sums[e] = warp_combine<8>(all.sums[e] * share, Sum());
  if (wanted < ITEMS && threadIdx.x % 8 == 0)
    write_part(a, all, item / ROW_PARTS, item % ROW_PARTS);
}
