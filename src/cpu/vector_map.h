// Conversions, elementwise operations, softmax and norms. A part of vector_code.h.

// ---- Functions. The tables are least-squares fits at Chebyshev nodes, highest power first.

static const float erf_near_zero[] = {7.882497110e-05F,  -8.018854992e-04F, 5.189311942e-03F,
                                      -2.685432880e-02F, 1.128359746e-01F,  -3.761262690e-01F,
                                      1.128379166e+00F};  // erf(x) / x in x^2, to 1
static const float log_erfc[] = {-1.817336129e-05F, 2.691204951e-04F,  -1.968649995e-03F,
                                 1.000436472e-02F,  -4.154420090e-02F, -8.431109223e-01F,
                                 -2.638967255e+00F, -1.849605513e+00F};  // in x - 1, from 1 to 4
static const float tanh_near_zero[] = {-6.107784184e-03F, 2.100546159e-02F, -5.385283410e-02F,
                                       1.333278379e-01F,
                                       -3.333332908e-01F};  // (tanh(x) - x) / x^3 in x^2
static const float exp_series[] = {1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, .5F, 1, 1};

INLINE Floats polynomial(Floats x, const float *factors, int count) {
  Floats sum = splat(factors[0]);
  UNROLLED for (int i = 1; i < count; i++) sum = sum * x + factors[i];
  return sum;
}
#define POLYNOMIAL(x, factors) polynomial(x, factors, COUNT_OF(factors))

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & INT32_MAX); }
INLINE Floats with_sign_of(Floats x, Floats positive) {
  return (Floats)((Words)positive | ((Words)x & INT32_MIN));
}
INLINE Floats at_most(Floats x, float limit) { return choose(x > limit, splat(limit), x); }

INLINE Floats exponential(Floats x) {
  const float rounder = 0x1.8p23F, ln2_high = 0x1.62ep-1F, ln2_low = 0x1.0bfbe8p-15F;
  Words vanishes = x < -104.F;  // not computed, as underflow is slow
  x = at_most(choose(vanishes, splat(0), x), 89);
  Floats shifted = x * (float)M_LOG2E + rounder, n = shifted - rounder;
  Floats y = POLYNOMIAL(x - n * ln2_high - n * ln2_low, exp_series);
  Bits power = (Bits)shifted - (Bits)splat(rounder), half = (Bits)((Words)power >> 1);
  y = y * (Floats)((half + 127) << 23) * (Floats)((power - half + 127) << 23);
  return choose(vanishes, splat(0), y);
}

INLINE Floats error_function(Floats x) {
  Floats size = at_most(magnitude(x), 4);
  Floats far = 1 - exponential(POLYNOMIAL(size - 1, log_erfc));
  return with_sign_of(x, choose(size > 1, far, size * POLYNOMIAL(size * size, erf_near_zero)));
}

INLINE Floats hyperbolic_tangent(Floats x) {
  Floats size = magnitude(x), square = x * x;
  Floats near = size + size * square * POLYNOMIAL(square, tanh_near_zero);
  return with_sign_of(x, choose(size < .62F, near, 1 - 2 / (exponential(2 * size) + 1)));
}

INLINE Floats sigmoid(Floats x) {
  Floats small = exponential(-magnitude(x));
  return choose(x < 0, small, splat(1)) / (1 + small);
}

INLINE Floats nearest_integer(Floats x) {
  Floats size = magnitude(x);
  return with_sign_of(x, choose(size < 0x1p23F, size + 0x1p23F - 0x1p23F, size));
}

INLINE Floats rounded_down(Floats x) {
  Floats nearest = nearest_integer(x);
  return choose(nearest > x, nearest - 1, nearest);
}

// ---- Conversions

INLINE Floats from_half(DType dtype, Shorts halves) {
  Bits bits = __builtin_convertvector(halves, Bits);
  if (dtype == BF16) return (Floats)(bits << 16);
  Words size = (Words)bits & 0x7fff;
  Words normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
  Floats value = choose(size < 0x400, floats_of(size) * 0x1p-24F, (Floats)normal);
  return with_sign_of((Floats)(bits << 16), value);
}

INLINE Shorts to_half(DType dtype, Floats x) {
  Floats size = magnitude(x);
  Bits bits = (Bits)size;
  Words half;
  if (dtype == BF16) {
    half = (Words)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  } else {
    half = (Words)((bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
    half = choose_words(size < 0x1p-14F, (Words)(size + .5F) - (Words)splat(.5F), half);
    half = choose_words(size >= 65520.F, (Words){0} + 0x7c00, half);
  }
  half = choose_words(x != x, (Words){0} + (dtype == BF16 ? 0x7fc0 : 0x7e00), half);
  return __builtin_convertvector((Bits)half | ((Bits)x >> 16 & 0x8000), Shorts);
}

INLINE void widen_halves(DType dtype, const uint16_t *from, float *to, int64_t count) {
  Shorts halves = {0};
  for (; count >= LANES; count -= LANES, from += LANES, to += LANES) {
    memcpy(&halves, from, sizeof halves);
    store(to, from_half(dtype, halves));
  }
  if (!count) return;
  memcpy(&halves, from, count * sizeof *from);
  store_some(to, from_half(dtype, halves), count);
}

INLINE void narrow_halves(DType dtype, const float *from, uint16_t *to, int64_t count) {
  for (; count >= LANES; count -= LANES, from += LANES, to += LANES) {
    Shorts halves = to_half(dtype, load(from));
    memcpy(to, &halves, sizeof halves);
  }
  Shorts halves = to_half(dtype, load_some(from, count, 0));
  memcpy(to, &halves, count * sizeof *to);
}

#define CONVERT(From, To)                                                          \
  for (int64_t i = 0; i < count; i++) ((To *)to)[i] = (To)((const From *)from)[i]; \
  break

static TARGET void widen(DType dtype, const void *from, void *to, int64_t count) {
  switch (dtype) {
    case F16: widen_halves(F16, from, to, count); break;
    case BF16: widen_halves(BF16, from, to, count); break;
    case BOOL:
      for (int64_t i = 0; i < count; i++) ((int32_t *)to)[i] = ((const uint8_t *)from)[i] != 0;
      break;
    case U8: CONVERT(uint8_t, int32_t);
    case I8: CONVERT(int8_t, int32_t);
    case U16: CONVERT(uint16_t, int32_t);
    case I16: CONVERT(int16_t, int32_t);
    case U32: CONVERT(uint32_t, int64_t);
    default: memcpy(to, from, count * dtype_size(dtype));
  }
}

static TARGET void to_floats(DType dtype, const void *from, float *to, int64_t count) {
  switch (dtype) {
    case U8: CONVERT(uint8_t, float);
    case I8: CONVERT(int8_t, float);
    default: widen(dtype, from, to, count);
  }
}

static TARGET void narrow(DType dtype, const void *from, void *to, int64_t count) {
  switch (dtype) {
    case F16: narrow_halves(F16, from, to, count); break;
    case BF16: narrow_halves(BF16, from, to, count); break;
    case BOOL:
    case U8:
    case I8: CONVERT(int32_t, uint8_t);
    case U16:
    case I16: CONVERT(int32_t, uint16_t);
    case U32: CONVERT(int64_t, uint32_t);
    default: memcpy(to, from, count * dtype_size(dtype));
  }
}

// ---- Elementwise operations

#define EACH_VECTOR(...)                                                   \
  for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES) { \
    __VA_ARGS__;                                                           \
  }
#define OPERAND(lanes) load_some((lanes) + i, left, 1)
#define FLOATS(expression)                                              \
  EACH_VECTOR(Floats a = OPERAND(first), b = OPERAND(second); (void)b;  \
              store_some((float *)out + i, (Floats)(expression), left)) \
  return true

// An operand that the operation lacks repeats the first.
static TARGET bool map_floats(Op op, const void *const *in, void *out, int64_t count) {
  const float *first = in[0], *second = in[1], *third = in[2];
  switch (op) {
    case OP_NEG: FLOATS(-a);
    case OP_ABS: FLOATS(magnitude(a));
    case OP_FLOOR: FLOATS(rounded_down(a));
    case OP_CEIL: FLOATS(-rounded_down(-a));
    case OP_ROUND: FLOATS(nearest_integer(a));
    case OP_EXP: FLOATS(exponential(a));
    case OP_TANH: FLOATS(hyperbolic_tangent(a));
    case OP_ERF: FLOATS(error_function(a));
    case OP_SIGMOID: FLOATS(sigmoid(a));
    case OP_ADD: FLOATS(a + b);
    case OP_SUB: FLOATS(a - b);
    case OP_MUL: FLOATS(a * b);
    case OP_DIV: FLOATS(a / b);
    case OP_MIN: FLOATS(choose(a != a, a, choose(a < b, a, b)));
    case OP_MAX: FLOATS(choose(a != a, a, choose(a > b, a, b)));
    case OP_EQ: FLOATS((a == b) & 1);
    case OP_LT: FLOATS((a < b) & 1);
    case OP_LE: FLOATS((a <= b) & 1);
    case OP_SELECT: FLOATS(choose((Words)a != 0, b, OPERAND(third)));
    default: return false;
  }
}

#define EACH_LANE(Result, expression)                              \
  for (int64_t i = 0; i < count; i++) {                            \
    __typeof__(*first) a = first[i], b = second[i];                \
    (void)a, ((Result *)out)[i] = (Result)((void)b, (expression)); \
  }                                                                \
  return true

// Arithmetic wraps.
#define MAP_INTEGERS(name, Signed, Unsigned)                                        \
  static TARGET bool name(Op op, const void *const *in, void *out, int64_t count) { \
    const Signed *first = in[op == OP_SELECT], *second = in[1 + (op == OP_SELECT)]; \
    const int32_t *conditions = in[0];                                              \
    switch (op) {                                                                   \
      case OP_ADD: EACH_LANE(Signed, (Unsigned)a + b);                              \
      case OP_SUB: EACH_LANE(Signed, (Unsigned)a - b);                              \
      case OP_MUL: EACH_LANE(Signed, (Unsigned)(a)*b);                              \
      case OP_MIN: EACH_LANE(Signed, a < b ? a : b);                                \
      case OP_MAX: EACH_LANE(Signed, a < b ? b : a);                                \
      case OP_AND: EACH_LANE(Signed, (a)&b);                                        \
      case OP_OR: EACH_LANE(Signed, a | b);                                         \
      case OP_XOR: EACH_LANE(Signed, a ^ b);                                        \
      case OP_SHL: EACH_LANE(Signed, (Unsigned)a << (b & (8 * sizeof b - 1)));      \
      case OP_SHR: EACH_LANE(Signed, a >> (b & (8 * sizeof b - 1)));                \
      case OP_EQ: EACH_LANE(int32_t, a == b);                                       \
      case OP_LT: EACH_LANE(int32_t, a < b);                                        \
      case OP_LE: EACH_LANE(int32_t, a <= b);                                       \
      case OP_SELECT: EACH_LANE(Signed, conditions[i] ? a : b);                     \
      default: return false;                                                        \
    }                                                                               \
  }
MAP_INTEGERS(map_words, int32_t, uint32_t)
MAP_INTEGERS(map_longs, int64_t, uint64_t)

// ---- Rows

// Sums the vectors of a row, in stretches, so that a long one keeps its digits.
#define SUM_OF_ROW(sum, ...)                                              \
  double sum = 0;                                                         \
  for (int64_t i = 0, left = count; left > 0;) {                          \
    Floats part = {0};                                                    \
    for (int n = 0; n < 64 && left > 0; n++, i += LANES, left -= LANES) { \
      __VA_ARGS__;                                                        \
    }                                                                     \
    (sum) += total(part);                                                 \
  }

static TARGET float softmax(const float *x, float *out, int64_t count) {
  Floats tops = splat(-INFINITY);
  Words is_nan = {0};
  EACH_VECTOR(Floats a = load_some(x + i, left, -INFINITY); tops = choose(a > tops, a, tops);
              is_nan |= a != a)
  float top = -INFINITY;
  for (int i = 0; i < LANES; i++) top = tops[i] > top ? tops[i] : top;
  if (total(floats_of(is_nan)) != 0) top = NAN;
  SUM_OF_ROW(sum, Floats power = exponential(load_some(x + i, left, -INFINITY) - top);
             store_some(out + i, power, left); part += power)
  float factor = (float)(1 / sum);
  EACH_VECTOR(store_some(out + i, OPERAND(out) * factor, left))
  return top;
}

static TARGET void norm(const float *x, const float *scale, const float *shift, float epsilon,
                        bool centered, float *out, int64_t count) {
  float mean = 0;
  if (centered) {
    SUM_OF_ROW(sum, part += load_some(x + i, left, 0))
    mean = (float)(sum / (double)count);
  }
  SUM_OF_ROW(squares, Floats a = load_some(x + i, left, mean) - mean; part += a * a)
  float factor = (float)(1 / sqrt(squares / (double)count + epsilon));
  EACH_VECTOR(Floats a = (OPERAND(x) - mean) * factor; if (scale) a *= OPERAND(scale);
              if (shift) a += OPERAND(shift); store_some(out + i, a, left))
}
