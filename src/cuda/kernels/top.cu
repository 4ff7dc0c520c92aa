// Where the COUNT largest scores of a row are. A warp holds the row, as integers in their order.
constexpr int OWN = (WIDTH + 31) / 32;

// Above 0, which stands for a score that is taken.
__forceinline__ u32 rank_of(float score) {
  const u32 bits = __float_as_uint(fmaxf(score, -3.4028235e38f) + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

extern "C" __global__ void top(const __grid_constant__ Args a) {
  const Index row = Index(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32;
  const u32 lane = threadIdx.x % 32;
  start_next();
  await_inputs();
  if (row >= ROWS) return;
  u32 ranks[OWN];
  EACH (i, OWN) {
    float score[1];
    read_score(a, row, min(32 * i + lane, WIDTH - 1u), score);
    ranks[i] = 32 * i + lane < WIDTH ? rank_of(score[0]) : 0;
  }
  for (int round = 0; round < COUNT; round++) {
    u32 best = 0, place = 0;
    EACH (i, OWN)
      if (ranks[i] > best) best = ranks[i], place = 32 * i + lane;
    place = __reduce_min_sync(~0u, best == __reduce_max_sync(~0u, best) ? place : ~0u);
    EACH (i, OWN)
      if (32 * i + lane == place) ranks[i] = 0;
    if (!lane) OUTPUT[row * COUNT + round] = place;
  }
}
