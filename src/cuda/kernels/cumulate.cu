// Running totals along the middle axis of [outer, LENGTH, INNER]: a thread for each line, or with
// BY_BLOCK a block, which takes THREADS * OWN elements at a time.
constexpr int OWN = 4;
using Number = Wide<T>;

struct Line {
  const Args &a;
  Index outer, inner;
  Number identity[1];

  __forceinline__ Line(const Args &args, Index line)
      : a(args), outer(line / INNER), inner(line % INNER) {
    read_identity(a, 0, identity);
  }

  __forceinline__ Index place(Index i) const { return REVERSE ? opaque(LENGTH - 1 - i) : i; }

  __forceinline__ void read_run(Index first, Number (&run)[OWN][1]) const {
    EACH (i, OWN) {
      run[i][0] = identity[0];
      if (first + i < LENGTH) read(a, outer, place(first + i), inner, run[i]);
    }
  }

  // Returns the total after the run.
  __forceinline__ Number write_run(Index first, const Number (&run)[OWN][1], Number total) const {
    EACH (i, OWN) {
      const Number before = total;
      total = COMBINE(total, run[i][0]);
      if (first + i < LENGTH)
        write(a, outer, place(first + i), inner, {EXCLUSIVE ? before : total});
    }
    return total;
  }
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

extern "C" __global__ void __launch_bounds__(THREADS) cumulate(const __grid_constant__ Args a) {
  const Index which = BY_BLOCK ? blockIdx.x : Index(blockIdx.x) * THREADS + threadIdx.x;
  const Line line(a, which);
  Number total = line.identity[0], run[OWN][1];
  await_inputs();
  if constexpr (!BY_BLOCK) {
    for (Index first = 0; first < LENGTH && which < LINES; first += OWN) {
      line.read_run(first, run);
      total = line.write_run(first, run, total);
    }
  } else {
    __shared__ Number of_warps[2][32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    for (Index start = 0, side = 0; start < LENGTH; start += THREADS * OWN, side ^= 1) {
      line.read_run(start + threadIdx.x * OWN, run);
      Number own = run[0][0];
      EACH (i, OWN - 1) own = COMBINE(own, run[i + 1][0]);
      own = warp_totals(own);
      if (lane == 31) of_warps[side][warp] = own;
      __syncthreads();
      const Number warps =
          warp_totals(lane < THREADS / 32 ? of_warps[side][lane] : line.identity[0]);
      const Number earlier_warps = __shfl_sync(~0u, warps, warp + 31),
                   earlier_lanes = __shfl_up_sync(~0u, own, 1);
      Number before = warp ? COMBINE(total, earlier_warps) : total;
      if (lane) before = COMBINE(before, earlier_lanes);
      line.write_run(start + threadIdx.x * OWN, run, before);
      total = COMBINE(total, Number(__shfl_sync(~0u, warps, 31)));
    }
  }
}
