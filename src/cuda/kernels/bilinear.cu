// A thread weighs the four pixels around one point, in OWN groups of LANES channels, which lie
// last.

// The two pixels around a point on one axis. Those outside the image stand at its edge.
struct Around {
  Index pixels[2];
  float weights[2];
  bool inside[2];

  __forceinline__ Around(float place, Index size) {
    const float whole = floorf(place), last = size - 1;
    EACH (i, 2) {
      inside[i] = whole + i >= 0 && whole + i <= last;
      pixels[i] = min(Index(fminf(whole + i, last)), size - 1);  // the cast takes negatives to 0
      weights[i] = 1 - fabsf(place - whole - i);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) bilinear(const __grid_constant__ Args a) {
  const Index at = Index(blockIdx.x) * THREADS + threadIdx.x;
  const Index first = at % (GROUPS / OWN) * OWN, point = at / (GROUPS / OWN);
  await_inputs();
  if (point >= IMAGES * POINTS) return;
  float row[1], column[1], totals[OWN][LANES] = {};
  read_row(a, point, row);
  read_column(a, point, column);
  const Around y(row[0], HEIGHT), x(column[0], WIDTH);
  EACH (i, OWN)
    EACH (tap, 4) {
      float pixel[LANES];
      read(a, point / POINTS, y.pixels[tap % 2], x.pixels[tap / 2], first + i, pixel);
      const bool counts = !ZEROS || (y.inside[tap % 2] && x.inside[tap / 2]);
      EACH (lane, LANES)
        totals[i][lane] += (counts ? pixel[lane] : 0) * (y.weights[tap % 2] * x.weights[tap / 2]);
    }
  EACH (i, OWN) write(a, point, first + i, totals[i]);
}
