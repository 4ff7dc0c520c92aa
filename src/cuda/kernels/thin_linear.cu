// Up to 16 rows times a weight, on tensor cores: the weight is the left operand, and each input row
// a column. A float32 input is three planes of bfloat16, which add up to it exactly.
#include "packed_fields.cuh"
#include "thin_layer.cuh"

constexpr int PLANES = sizeof(T) == 4 ? 3 : 1, COLUMN_TILES = (ROWS + 7) / 8;
constexpr bool HAS_FLOAT_ZEROS = ZERO_BITS > 8;

// A lane has FIELDS neighbours of each four times as many, in row lane / 4 of each tile of columns.
struct Halves {
  static constexpr int SCRATCH_BYTES = 0, FIELDS = BITS == 16 ? 8 : 32 / BITS;
  static constexpr int PAIRS = FIELDS / 2, SHARES = STEP_FIELDS / (4 * FIELDS);
  // Float16 has no range to spare, so a step is first divided by its own root mean square.
  static constexpr bool IS_SCALED = NORMED && same_type<T, f16>, HOLDS_GAINS = false;
  using Products = float[COLUMN_TILES][4];
  const Args &a;
  char *const scratch;
  struct Step {
    u32 pairs[COLUMN_TILES][SHARES][PLANES][PAIRS];
    float units[COLUMN_TILES][2];
  } steps[SPAN];
  float squares[COLUMN_TILES] = {};

  static __forceinline__ u32 field(u32 step, int share) {
    return step * STEP_FIELDS + (4 * share + threadIdx.x % 4) * FIELDS;
  }

  // Which of a lane's fields is half `h` of a pair; `field_pair` takes packed weights in this
  // order.
  static constexpr int paired(int pair, int h) {
    return BITS == 16 ? 2 * pair + h : pair + h * PAIRS;
  }

  __forceinline__ void anticipate(u32) const {}

  static __forceinline__ void split(u32 (&planes)[PLANES][PAIRS], const float (&x)[FIELDS]) {
    EACH (i, PAIRS) {
      float two[2] = {x[paired(i, 0)], x[paired(i, 1)]};
      EACH (plane, PLANES) {
        planes[plane][i] =
            PLANES == 1 ? pack_pair<H>(two[0], two[1])
                        : __byte_perm(__float_as_uint(two[0]), __float_as_uint(two[1]), 0x7632);
        for (float &rest : two)
          rest = fabsf(rest) == INFINITY ? 0 : rest - widen(bf16{u16(__float_as_uint(rest) >> 16)});
      }
    }
  }

  __forceinline__ void apply_gains(float (&x)[FIELDS], u32 first, float factor) const {
    float gains[FIELDS];
    read_gains(a, gains, first);
    EACH (e, FIELDS) x[e] *= gains[e] * factor;
  }

  __forceinline__ void scale(Step &own, int c, u32 step, float mean_square) const {
    const float inverse = rsqrtf(mean_square), unit = mean_square * inverse;
    EACH (e, 2) own.units[c][e] = __shfl_sync(~0u, unit, threadIdx.x % 4 * 8 + 4 * e);
    EACH (share, SHARES) {
      float x[FIELDS];
      EACH (e, FIELDS)
        x[paired(e / 2, e % 2)] = widen(H{u16(own.pairs[c][share][0][e / 2] >> e % 2 * 16)});
      apply_gains(x, field(step, share), inverse);
      split(own.pairs[c][share], x);
    }
  }

  template <class Note>
  __forceinline__ void take(u32 first_step, Note note) {
    EACH (i, SPAN)
      EACH (c, COLUMN_TILES) {
        const u32 step = first_step + i * SPLIT, row = 8 * c + threadIdx.x % 32 / 4;
        float sums[2] = {};
        EACH (share, SHARES) {
          float x[FIELDS];
          read_inputs(a, x, min(row, u32(M - 1)), field(step, share));
          EACH (e, FIELDS) sums[e % 2] += x[e] * x[e];
          if (NORMED && !IS_SCALED) apply_gains(x, field(step, share), 1);
          split(steps[i].pairs[c][share], x);
        }
        if (!NORMED) continue;
        const float sum = warp_combine<4>(sums[0] + sums[1], Sum());
        squares[c] += sum;
        if (i == SPAN - 1 && threadIdx.x % 4 == 0 && row < ROWS) note(row, squares[c]);
        if (IS_SCALED) scale(steps[i], c, step, fmaf(sum, 1.f / STEP_FIELDS, 1e-30f));
      }
  }

#if BITS == 16

  static __forceinline__ void add_products(Products &sums, const Step &own, const Item &item,
                                           u32 step) {
    EACH (pair, STEP_CHUNKS / 2) {
      const bool is_inside = K % STEP_FIELDS == 0 || field(step, pair / 2) < K;
      u32 words[4];
      EACH (e, 4) words[e] = is_inside ? item.pairs[pair][e] : 0;
      EACH (c, COLUMN_TILES) {
        const u32 *x = own.pairs[c][pair / 2][0] + pair % 2 * 2;
        mma<H>(sums[c], words, {x[0], x[1]});
      }
    }
  }

#else

  // A run's products are exact, and are scaled afterwards.
  static constexpr int CHUNK_RUNS = RUN < CHUNK_FIELDS ? CHUNK_FIELDS / RUN : 1;

  // Lanes that hold fields of another run take zeros for their inputs.
  static __forceinline__ void add_chunk(Products &products, Products &input_sums, const Step &own,
                                        const Item &item, int r, int chunk) {
    constexpr u32 ONE = pair_power<H>(0);
    const bool is_own = threadIdx.x % 4 * CHUNK_RUNS / 4 == r % CHUNK_RUNS;
    EACH (j, PAIRS / 2) {
      u32 weights[4];
      EACH (e, 4)
        weights[e] =
            field_pair<H, BITS>(item.word(chunk, e % 2), 2 * j + e / 2, item.zero(r, e % 2));
      EACH (c, COLUMN_TILES)
        EACH (plane, PLANES) {
          const u32 *x = own.pairs[c][chunk][PLANES - 1 - plane] + 2 * j;
          const u32 taken[2] = {is_own ? x[0] : 0, is_own ? x[1] : 0};
          mma<H>(products[c], weights, taken);
          if (HAS_FLOAT_ZEROS) mma<H>(input_sums[c], {ONE, ONE, ONE, ONE}, taken);
        }
    }
  }

  static __forceinline__ void add_products(Products &sums, const Step &own, const Item &item,
                                           u32 step) {
    EACH (r, STEP_FIELDS / RUN) {
      Products products = {}, input_sums = {};
      EACH (i, RUN * CHUNK_RUNS / CHUNK_FIELDS)
        add_chunk(products, input_sums, own, item, r, r * RUN / CHUNK_FIELDS + i);
      EACH (c, COLUMN_TILES)
        EACH (e, 4) {
          if (HAS_FLOAT_ZEROS) products[c][e] -= item.surplus(r, e / 2) * input_sums[c][e];
          if (is_in_row(step, r * RUN)) sums[c][e] += item.scale(r, e / 2) * products[c][e];
        }
    }
  }

#endif

  template <class Place>
  __forceinline__ void multiply(int i, const Item &item, u32 step, bool adds, Place place) const {
    const auto each = [&](auto visit) {
      EACH (c, COLUMN_TILES)
        EACH (e, 4) {
          const u32 row = 8 * c + threadIdx.x % 4 * 2 + e % 2;
          visit(c, e, row < ROWS, place(row % ROWS, threadIdx.x % 32 / 4 + e / 2 * 8));
        }
    };
    Products sums = {}, earlier;
    each([&](int c, int e, bool is_own, float &sum) { earlier[c][e] = adds && is_own ? sum : 0; });
    add_products(sums, steps[i], item, step);
    each([&](int c, int e, bool is_own, float &sum) {
      const float total = fmaf(sums[c][e], IS_SCALED ? steps[i].units[c][e % 2] : 1, earlier[c][e]);
      if (is_own) sum = total;
    });
  }
};

extern "C" __global__ void __maxnreg__(REGISTERS) thin_linear(const __grid_constant__ Args a) {
  run_layer<Halves>(a);
}
