// What the two kernels of a reduction share. PARTS threads work on each group of OWN outputs.
#pragma once

// What some of one output's elements come to.
struct Partial {
  Wide<T> value;
#if FINDS_POSITION
  Index position = ~Index(0);

  // The first of equals wins, and so does the first NaN.
  __forceinline__ void add(Partial other) {
    const Wide<T> best = COMBINE(value, other.value);
    const auto is_best = [&](Wide<T> x) { return x == best || x != x; };
    if (!is_best(value) || (is_best(other.value) && other.position < position)) *this = other;
  }
  __forceinline__ static Partial of(Wide<T> value, Index position) { return {value, position}; }
  __forceinline__ i64 result() const { return position; }
#else
  __forceinline__ void add(Partial other) { value = COMBINE(value, other.value); }
  __forceinline__ static Partial of(Wide<T> value, Index) { return {value}; }
  __forceinline__ Wide<T> result() const { return value; }
#endif
};

struct Partials {
  Partial own[OWN];

  __forceinline__ static Partials none(const Args &a) {
    Wide<T> identity[1];
    read_identity(a, 0, identity);
    Partials made;
    EACH (i, OWN) made.own[i].value = identity[0];
    return made;
  }

  __forceinline__ void add(const Partials &other) {
    EACH (i, OWN) own[i].add(other.own[i]);
  }

  // Leaves the total in part 0. The parts of one output are STRIDE threads apart.
  template <int STRIDE>
  __forceinline__ void gather(Index part) {
    __shared__ __align__(16) u8 memory[THREADS * sizeof(Partials)];
    Partials *shared = reinterpret_cast<Partials *>(memory);
    UNROLL
    for (int step = PARTS / 2; step; step /= 2) {
      if (part >= step && part < 2 * step) shared[threadIdx.x] = *this;
      __syncthreads();
      if (part < step) add(shared[threadIdx.x + step * STRIDE]);
    }
  }

  __forceinline__ void finish(const Args &a, Index output) const {
    decltype(own[0].result()) results[OWN];
    EACH (i, OWN) results[i] = own[i].result();
    write(a, output, results);
  }
};
