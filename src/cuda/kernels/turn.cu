// Takes [outer, DOWN, ACROSS] to [outer, ACROSS, DOWN] through a tile of shared memory, so that
// both its reads and its writes run along memory.
constexpr int READS = TILE_ACROSS / READ_LANES, WRITES = TILE_DOWN / WRITE_LANES;

extern "C" __global__ void __launch_bounds__(THREADS) turn(const __grid_constant__ Args a) {
  __shared__ Wide<T> tile[TILE_ACROSS][TILE_DOWN + 1];
  start_next();
  const Index tiles_across = (ACROSS + TILE_ACROSS - 1) / TILE_ACROSS,
              tiles_down = (DOWN + TILE_DOWN - 1) / TILE_DOWN;
  const Index left = blockIdx.x % tiles_across * TILE_ACROSS,
              top = blockIdx.x / tiles_across % tiles_down * TILE_DOWN,
              outer = blockIdx.x / tiles_across / tiles_down;
  const int read_at = threadIdx.x % READS * READ_LANES,
            write_at = threadIdx.x % WRITES * WRITE_LANES;
  await_inputs();
#pragma unroll(READ_LANES > 2 ? 2 : 4)
  for (int i = 0; i < TILE_DOWN * READS / THREADS; i++) {
    const int row = i * (THREADS / READS) + threadIdx.x / READS;
    Wide<T> held[READ_LANES];  // past the edges it repeats the last, so that loads need no branch
    read(a, outer, min(top + row, DOWN - 1), min(left + read_at, ACROSS - 1) / READ_LANES, held);
    EACH (lane, READ_LANES) tile[read_at + lane][row] = held[lane];
  }
  __syncthreads();
#pragma unroll 2
  for (int i = 0; i < TILE_ACROSS * WRITES / THREADS; i++) {
    const int row = i * (THREADS / WRITES) + threadIdx.x / WRITES;
    Wide<T> held[WRITE_LANES];
    EACH (lane, WRITE_LANES) held[lane] = tile[row][write_at + lane];
    if (left + row < ACROSS && top + write_at < DOWN)
      write(a, outer, left + row, (top + write_at) / WRITE_LANES, held);
  }
}
