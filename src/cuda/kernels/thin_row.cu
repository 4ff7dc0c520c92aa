// One row times 4-bit weights, on the integer tensor cores: turning the weights into floats would
// take as long as reading them. Each step's 256 inputs become fixed-point numbers of 23 bits, which
// are three columns of signed bytes.
#include "thin_layer.cuh"

constexpr int DIGITS = 3, DIGIT_BYTES = 4 * 80;  // spreads a quad's lanes over the banks
static_assert(BITS == 4 && STEP_CHUNKS == 8 && RUN >= 32 && ROWS == 1);

// Added to a float, it leaves the nearest integer in the low bits.
constexpr float ROUNDER = 12582912;

// The inputs of one step. The lanes of a quad each have one digit's sums.
struct Digits {
  u32 bytes[STEP_CHUNKS][2];  // for the low and the high fields of this lane's word of each chunk
  float unit;                 // of this lane's sums
  float sums[STEP_CHUNKS];    // of this lane's digits, if there are zero points

  // Each lane brings the eight inputs of one word.
  __forceinline__ void set(float (&x)[8], char *scratch) {
    const u32 lane = threadIdx.x % 32, digit = lane % 4;
    u32 top = 25 << 23, fixed[8];
    EACH (e, 8) top = max(top, __float_as_uint(fabsf(x[e])));
    top = __reduce_max_sync(~0u, top);
    const u32 exponent = top >> 23;
    unit = digit < DIGITS ? __uint_as_float((exponent - 24 + 8 * digit) << 23) : 0;
    if (exponent == 255) {  // an infinity counts as 1, of an infinite unit
      EACH (e, 8) x[e] = fabsf(x[e]) == INFINITY ? copysignf(0x1p108f, x[e]) : 0;
      unit = digit ? 0 : __uint_as_float(top);
    }
    const float scale = __uint_as_float((274 - exponent) << 23);
    EACH (e, 8) fixed[e] = __float_as_uint(fmaf(x[e], scale, ROUNDER + 0x8080));
    Lanes<u32, 2> own[DIGITS];
    EACH (h, 2) {
      const u32 *f = fixed + h;
      const u32 low[2] = {__byte_perm(f[0], f[2], 0x5140), __byte_perm(f[4], f[6], 0x5140)};
      const u32 high =
          __byte_perm(__byte_perm(f[0], f[2], 0x62), __byte_perm(f[4], f[6], 0x62), 0x5410);
      own[0].lanes[h] = __byte_perm(low[0], low[1], 0x5410) ^ 0x80808080;
      own[1].lanes[h] = __byte_perm(low[0], low[1], 0x7632) ^ 0x80808080;
      own[2].lanes[h] = (high + 0x40404040) ^ 0x80808080;
    }
    __syncwarp();
    EACH (d, DIGITS) store((u32 *)(scratch + d * DIGIT_BYTES + lane % 4 * 80), lane / 4, own[d]);
    __syncwarp();
    const u32 *column =
        (const u32 *)(scratch + min(lane / 8, DIGITS - 1) * DIGIT_BYTES + lane % 4 * 80);
    EACH (pair, STEP_CHUNKS / 2) {
      const auto words = load<4>(column, pair);
      EACH (e, 4) bytes[2 * pair + e / 2][e % 2] = words.lanes[e];
    }
    EACH (chunk, ZERO_BITS ? STEP_CHUNKS : 0) {
      i32 c[4] = {};
      mma<i8, i8>(c, {0x10101010, 0x10101010, 0x10101010, 0x10101010}, bytes[chunk]);
      sums[chunk] = c[0];
    }
  }
};

struct Row {
  static constexpr int SCRATCH_BYTES = DIGITS * DIGIT_BYTES;
  static constexpr bool HOLDS_GAINS = SPAN == ROUNDS;
  const Args &a;
  char *const scratch;
  Digits steps[SPAN];
  float gains[SPAN][8], squares = 0;

  static __forceinline__ u32 field(u32 step, int i) {
    return (step + i * SPLIT) * STEP_FIELDS + threadIdx.x % 32 * 8;
  }

  __forceinline__ void anticipate(u32 step) {
    EACH (i, NORMED * SPAN) read_gains(a, gains[i], field(step, i));
  }

  template <class Note>
  __forceinline__ void take(u32 step, Note note) {
    float x[SPAN][8];
    EACH (i, SPAN) read_inputs(a, x[i], 0, field(step, i));
    if (!HOLDS_GAINS && step >= SPLIT) anticipate(step);
    EACH (i, SPAN) {
      EACH (e, NORMED * 8) squares += x[i][e] * x[i][e], x[i][e] *= gains[i][e];
      steps[i].set(x[i], scratch);
    }
    const float sum = NORMED ? warp_combine<32>(squares, Sum()) : 0;
    if (NORMED && threadIdx.x % 32 == 0) note(0, sum);
  }

  // A field in the high half of a byte, with its top bit flipped, is 16 times the field less 8.
  template <class Place>
  __forceinline__ void multiply(int i, const Item &item, u32 step, bool adds, Place place) const {
    const Digits &digits = steps[i];
    const u32 lane = threadIdx.x % 32;
    float &total = place(0, lane % 2 * 8 + lane / 4), sums[2] = {};
    const float earlier = adds && lane % 4 < 2 ? total : 0;
    EACH (chunk, STEP_CHUNKS) {
      const int run = chunk * CHUNK_FIELDS / RUN;
      u32 fields[4];
      EACH (e, 4) {
        fields[e] = item.word(chunk, e % 2) * (e < 2 ? 16 : 1);
        asm("lop3.b32 %0, %0, 0xf0f0f0f0, %1, 0x6a;" : "+r"(fields[e]) : "r"(0x80808080));
      }
      i32 c[4] = {};
      mma<i8, i8>(c, fields, digits.bytes[chunk]);
      EACH (h, 2) {
        float product = c[2 * h];
        if (ZERO_BITS) product -= item.surplus(run, h) * digits.sums[chunk];
        if (is_in_row(step, chunk * CHUNK_FIELDS)) sums[h] += item.scale(run, h) * product;
      }
    }
    EACH (h, 2) sums[h] *= digits.unit;
    // Lanes 0 and 1 of quad q add up the digits of rows q and q + 8.
    float sum = lane % 2 ? sums[1] : sums[0];
    sum += __shfl_xor_sync(~0u, lane % 2 ? sums[0] : sums[1], 1);
    sum += __shfl_xor_sync(~0u, sum, 2);
    if (lane % 4 < 2) total = earlier + sum;
  }
};

extern "C" __global__ void __maxnreg__(REGISTERS) thin_row(const __grid_constant__ Args a) {
  run_layer<Row>(a);
}
