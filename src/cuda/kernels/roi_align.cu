// A thread combines the samples of one bin in LANES channels, which lie last.

// One axis of a region, and of one bin of it.
struct Side {
  float start, extent;
  u32 count;
  Index size;

  __forceinline__ Side(const float (&corners)[4], int axis, Index bin, float bins, Index pixels,
                       float scale)
      : size(pixels) {
    const float first = __fmul_rn(corners[axis], scale) - (HALF_PIXEL ? 0.5f : 0),
                end = __fmul_rn(corners[2 + axis], scale) - (HALF_PIXEL ? 0.5f : 0);
    extent = (HALF_PIXEL ? end - first : op_max(end - first, 1.0f)) / bins;
    start = first + bin * extent;
    count = RATIO ? RATIO : u32(ceilf(extent));  // 0 for NaN and below 0
  }
};

// The two pixels that a sample lies between on one axis, and the second one's weight.
struct Between {
  Index pixels[2];
  float weight;
  bool is_near;

  __forceinline__ Between(const Side &side, u32 sample) {
    float place = side.start + (sample + 0.5f) * side.extent / side.count;
    is_near = place >= -1 && place <= side.size;
    place = fminf(fmaxf(place, 0), side.size - 1);
    pixels[0] = min(Index(place), side.size - 1);
    pixels[1] = min(pixels[0] + 1, side.size - 1);
    weight = place - floorf(place);
  }

  __forceinline__ float weight_of(int pixel) const { return pixel ? weight : 1 - weight; }
};

extern "C" __global__ void __launch_bounds__(THREADS) roi_align(const __grid_constant__ Args a) {
  const Index at = Index(blockIdx.x) * THREADS + threadIdx.x, group = at % GROUPS,
              bin = at / GROUPS, region = bin / (ACROSS * DOWN);
  await_inputs();
  if (region >= REGIONS) return;
  float corners[4], totals[LANES];
  i64 image[1];
  read_region(a, region, 0, corners);
  read_image(a, region, image);
  const Side across(corners, 0, bin % ACROSS, ACROSS, WIDTH, SCALE),
      down(corners, 1, bin / ACROSS % DOWN, DOWN, HEIGHT, SCALE);
  // A region with too many samples has failed its check.
  const u32 samples = u64(across.count) * down.count > MOST_SAMPLES ? 0 : across.count * down.count;
  EACH (i, LANES) totals[i] = AVERAGES || !samples ? 0 : -INFINITY;
  for (u32 j = 0; samples && j < down.count; j++) {
    const Between y(down, j);
#pragma unroll 2
    for (u32 k = 0; k < across.count; k++) {
      const Between x(across, k);
      EACH (tap, 4) {
        const Index pixel =
            (Index(image[0]) * HEIGHT + y.pixels[tap / 2]) * WIDTH + x.pixels[tap % 2];
        const auto values = load<LANES>(INPUT, pixel * GROUPS + group);
        const float weight = y.weight_of(tap / 2) * x.weight_of(tap % 2);
        EACH (i, LANES) {
          const float part = x.is_near && y.is_near ? weight * widen(values.lanes[i]) : 0;
          totals[i] = AVERAGES ? totals[i] + part : op_max(totals[i], part);
        }
      }
    }
  }
  EACH (i, AVERAGES ? LANES : 0) totals[i] /= max(samples, 1u);
  write(a, at, totals);
}
