// Running totals along the middle axis of [outer, LENGTH, INNER]: a thread for each chunk of a
// line, or with BY_BLOCK a block, which takes THREADS * OWN elements at a time. Without WRITES it
// only leaves each chunk's total in TOTALS, as [CHUNKS, LINES].
constexpr int OWN = BY_BLOCK ? 4 : 8;
using Number = Wide<T>;
using Run = Number[OWN / LANES][LANES];

struct Chunk {
  const Args &a;
  Index line, number, end;
  Number identity[1];

  __forceinline__ Chunk(const Args &args, Index which)
      : a(args),
        line(which % LINES),
        number(which / LINES),
        end(min((number + 1) * CHUNK, LENGTH)) {
    read_identity(a, 0, identity);
  }

  // The group of lanes that holds element `i` of the line.
  __forceinline__ Index group_of(Index i) const {
    const Index place = REVERSE ? opaque(LENGTH - 1 - i) : i;
    return ((line / INNER * LENGTH + place) * INNER + line % INNER) / LANES;
  }

  __forceinline__ void read_run(Index first, Run &run) const {
    EACH (i, OWN / LANES) {
      EACH (lane, LANES) run[i][lane] = identity[0];
      if (first + i * LANES < end) read(a, group_of(first + i * LANES), run[i]);
    }
  }

  // Returns the total after the run.
  __forceinline__ Number write_run(Index first, const Run &run, Number total) const {
    EACH (i, OWN / LANES) {
      Number totals[LANES];
      EACH (lane, LANES) {
        const Number before = total;
        total = COMBINE(total, run[i][lane]);
        totals[lane] = EXCLUSIVE ? before : total;
      }
      if (WRITES && first + i * LANES < end) write(a, group_of(first + i * LANES), totals);
    }
    return total;
  }

#ifdef TOTALS
  __forceinline__ Number earlier_total(Index other) const {
    return WRITES && other < number ? TOTALS[other * LINES + line] : identity[0];
  }
  __forceinline__ void leave(Number total) const {
    if (!WRITES) TOTALS[number * LINES + line] = total;
  }
#else
  __forceinline__ Number earlier_total(Index) const { return identity[0]; }
  __forceinline__ void leave(Number) const {}
#endif
};

// The total of the lanes up to this one.
__forceinline__ Number warp_totals(Number x) {
  UNROLL
  for (int step = 1; step < 32; step *= 2) {
    const Number earlier = __shfl_up_sync(~0u, x, step);
    if (threadIdx.x % 32 >= step) x = COMBINE(earlier, x);
  }
  return x;
}

// Adds each thread's `own` to `total`, and returns the total before this thread's.
__forceinline__ Number add_block(Number own, Number &total, Number identity, int &side) {
  __shared__ Number of_warps[2][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  own = warp_totals(own);
  if (lane == 31) of_warps[side][warp] = own;
  __syncthreads();
  const Number warps = warp_totals(lane < THREADS / 32 ? of_warps[side][lane] : identity);
  const Number earlier_warps = __shfl_sync(~0u, warps, warp + 31),
               earlier_lanes = __shfl_up_sync(~0u, own, 1);
  Number before = warp ? COMBINE(total, earlier_warps) : total;
  if (lane) before = COMBINE(before, earlier_lanes);
  total = COMBINE(total, Number(__shfl_sync(~0u, warps, 31)));
  side ^= 1;
  return before;
}

extern "C" __global__ void __launch_bounds__(THREADS) cumulate(const __grid_constant__ Args a) {
  const Chunk chunk(a, BY_BLOCK ? blockIdx.x : Index(blockIdx.x) * THREADS + threadIdx.x);
  Number total = chunk.identity[0];
  Run run;
  await_inputs();
  if (chunk.number >= CHUNKS) return;
  if constexpr (!BY_BLOCK) {
#pragma unroll 8
    for (Index other = 0; WRITES && other < chunk.number; other++)
      total = COMBINE(total, chunk.earlier_total(other));
    for (Index first = chunk.number * CHUNK; first < chunk.end; first += OWN) {
      chunk.read_run(first, run);
      total = chunk.write_run(first, run, total);
    }
  } else {
    int side = 0;
    if (WRITES && chunk.number)
      add_block(chunk.earlier_total(threadIdx.x), total, chunk.identity[0], side);
    for (Index start = chunk.number * CHUNK; start < chunk.end; start += THREADS * OWN) {
      chunk.read_run(start + threadIdx.x * OWN, run);
      Number own = run[0][0];
      EACH (i, OWN - 1) own = COMBINE(own, run[(i + 1) / LANES][(i + 1) % LANES]);
      chunk.write_run(start + threadIdx.x * OWN, run,
                      add_block(own, total, chunk.identity[0], side));
    }
  }
  if (!BY_BLOCK || !threadIdx.x) chunk.leave(total);
}
