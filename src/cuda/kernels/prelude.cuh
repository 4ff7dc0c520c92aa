// What every kernel and all generated code can use. It includes nothing, so NVRTC takes little
// time.
#pragma once

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <class A, class B>
constexpr bool same_type = false;
template <class A>
constexpr bool same_type<A, A> = true;
template <class T>
constexpr bool is_float = same_type<T, float> || same_type<T, double>;

#define UNROLL _Pragma("unroll")
// An unrolled loop from 0.
#define EACH(i, count) \
  UNROLL               \
  for (int i = 0; i < (count); i++)
#define INFINITY __int_as_float(0x7f800000)

// ---- A step's arguments, and its checks

struct Failure {
  u64 origin, what;
  i64 limit, value;
};

struct StatusWord {
  u32 is_set;
  Failure *failure;  // in host memory
};

#ifdef WORDS
using Index = INDEX;

struct Args {
  StatusWord *status;
  u64 words[WORDS];
};
#endif

// The first failure of a run is the one that is reported.
__forceinline__ void report(StatusWord *status, Failure failure) {
  if (!atomicExch(&status->is_set, 1)) *status->failure = failure;
}

// A kernel may start before the one ahead of it has finished. Each must call this before it writes
// anything, or reads anything but constants. It also lets the next kernel start.
__forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next kernel start before this one's inputs are there. A short kernel calls it first, so
// that the layer after it has time to load its weights, which saves 0.5 to 0.8 us.
__forceinline__ void start_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Hides how an index came about. NVRTC 13.0 moves the constant out of `191 - 4 * i - lane` before
// it widens the rest, which has wrapped around, and so reads 16 GiB past the tensor.
template <class I>
__forceinline__ I opaque(I index) {
  if constexpr (sizeof index == 4) asm("" : "+r"(index));
  return index;
}

// ---- Types. Half precision is computed as float.

template <class T>
__forceinline__ T widen(T x) {
  return x;
}
__forceinline__ float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
__forceinline__ float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

template <class T>
using Wide = decltype(widen(T{}));

template <class To, class From>
__forceinline__ To convert(From x) {
  To to;
  if constexpr (same_type<To, f16> && same_type<From, double>) {
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(to.bits) : "d"(x));
  } else if constexpr (same_type<To, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(float(x)));
  } else if constexpr (same_type<To, bf16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(float(x)));
  } else if constexpr (is_float<From> && sizeof(To) < 4 && !same_type<To, bool>) {
    to = To(int(x));  // wraps, as CPUs do
  } else {
    to = To(x);
  }
  return to;
}

template <class To, class From>
__forceinline__ To bit_cast(From x) {
  To to;
  memcpy(&to, &x, sizeof to);
  return to;
}

template <class T>
__forceinline__ T from_bits(u64 word) {
  if constexpr (is_float<T>)
    return bit_cast<T>(word);
  else
    return T(word);
}

// Neighbouring elements that move in one access.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Lanes {
  T lanes[COUNT];
};

template <int BYTES>
struct Unit {
  using Type = uint4;
};
template <>
struct Unit<8> {
  using Type = uint2;
};
template <>
struct Unit<4> {
  using Type = u32;
};
template <>
struct Unit<2> {
  using Type = u16;
};
template <>
struct Unit<1> {
  using Type = u8;
};

template <class T, int COUNT>
struct Units {
  using Type = typename Unit<sizeof(T) * COUNT>::Type;
  Type units[sizeof(T) * COUNT / sizeof(Type)];
};

template <int COUNT, class T, class I>
__forceinline__ Lanes<T, COUNT> load(const T *memory, I group) {
  return bit_cast<Lanes<T, COUNT>>(reinterpret_cast<const Units<T, COUNT> *>(memory)[group]);
}

// For lanes that a loop then takes one by one. Of a plain `load`, NVRTC makes loads of 4 bytes.
template <int COUNT, class T, class I>
__forceinline__ Lanes<T, COUNT> load_whole(const T *memory, I group) {
  Units<T, COUNT> read = reinterpret_cast<const Units<T, COUNT> *>(memory)[group];
  for (auto &unit : read.units) {
    if constexpr (sizeof unit == 8) asm("" : "+r"(unit.x), "+r"(unit.y));
    if constexpr (sizeof unit == 16)
      asm("" : "+r"(unit.x), "+r"(unit.y), "+r"(unit.z), "+r"(unit.w));
  }
  return bit_cast<Lanes<T, COUNT>>(read);
}

template <int COUNT, class T, class I>
__forceinline__ void store(T *memory, I group, const Lanes<T, COUNT> &value) {
  reinterpret_cast<Units<T, COUNT> *>(memory)[group] = bit_cast<Units<T, COUNT>>(value);
}

// ---- The IR's elementwise operations, by their names in ops.def

#define UNARY(name, value)           \
  template <class T>                 \
  __forceinline__ T op_##name(T x) { \
    return value;                    \
  }
#define BINARY(name, value)               \
  template <class T>                      \
  __forceinline__ T op_##name(T x, T y) { \
    return value;                         \
  }
#define COMPARE(name, sign)                  \
  template <class T>                         \
  __forceinline__ bool op_##name(T x, T y) { \
    return x sign y;                         \
  }
#define MATH(name) UNARY(name, name(x))

// clang-format off
MATH(floor) MATH(ceil) MATH(sqrt) MATH(exp) MATH(expm1) MATH(log) MATH(log1p) MATH(erf)
MATH(sin) MATH(cos) MATH(tan) MATH(asin) MATH(acos) MATH(atan)
MATH(sinh) MATH(cosh) MATH(tanh) MATH(asinh) MATH(acosh) MATH(atanh)
UNARY(neg, -x)
UNARY(round, rint(x))
UNARY(sigmoid, 1 / (1 + exp(-x)))
UNARY(not, (same_type<T, bool> ? T(!x) : T(~x)))
BINARY(add, x + y) BINARY(sub, x - y) BINARY(mul, x * y) BINARY(pow, pow(x, y))
BINARY(and, x & y) BINARY(or, x | y) BINARY(xor, x ^ y) BINARY(shl, x << y) BINARY(shr, x >> y)
BINARY(min, x != x || x < y ? x : y)
BINARY(max, x != x || x > y ? x : y)
COMPARE(eq, ==) COMPARE(lt, <) COMPARE(le, <=)
    // clang-format on

    template <class T>
    __forceinline__ T op_select(bool condition, T x, T y) {
  return condition ? x : y;
}

// For half precision: within 1e-6 of erfc(|x|). The polynomial is a fit to log2(erfc(t)) / t.
__forceinline__ float short_tail(float x) {
  const float t = fabsf(x);
  float rest =
      (((-0.0029960987f * t + 0.029797262f) * t - 0.14893694f) * t - 0.9183765f) * t - 1.6279082f;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(rest) : "f"(rest * t));
  return rest;
}

__forceinline__ float short_erf(float x) {
  return fabsf(x) < 0x1p-7f ? 1.1283792f * x : copysignf(1 - short_tail(x), x);
}

__forceinline__ float short_erf_plus_one(float x) {
  const float tail = short_tail(x);
  return x < 0 ? tail : 2 - tail;
}

template <class T>
__forceinline__ T op_abs(T x) {
  if constexpr (is_float<T>)
    return fabs(x);
  else
    return x > 0 || T(-1) > 0 ? x : -x;
}

template <class T>
__forceinline__ bool divides_oddly(T y) {
  return y == 0 || (T(-1) < 1 && y == T(-1));
}

template <class T>
__forceinline__ T op_div(T x, T y) {
  if constexpr (is_float<T>)
    return x / y;
  else
    return divides_oddly(y) ? x * y : x / y;
}

template <class T>
__forceinline__ T op_rem(T x, T y) {
  if constexpr (is_float<T>)
    return fmod(x, y);
  else
    return divides_oddly(y) ? 0 : x % y;
}

// x / y to the last bit, without a branch, while nothing overflows or underflows.
__forceinline__ float ordinary_quotient(float x, float y) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(y));
  inverse = fmaf(inverse, fmaf(-y, inverse, 1), inverse);
  const float rough = x * inverse;
  return fmaf(fmaf(-rough, y, x), inverse, rough);
}

// OP_QUANTIZE, without branches or conversions. The quotient is that of a true division, as x is
// first brought within the range. An IS_DYNAMIC scale may be too small for that, until it is
// raised.
template <class T, bool IS_DYNAMIC>
struct Quantizer {
  static constexpr float ROUNDER = 0x1.8p23f, LOWEST = same_type<T, i8> ? -128 : 0;
  float raise, scale, zero;

  __forceinline__ Quantizer(float given, float zero)
      : raise(IS_DYNAMIC && given < 0x1p-100f ? 0x1p64f : 1), scale(given * raise), zero(zero) {}

  // The number of steps from the zero point, plus ROUNDER, which leaves it in the low bits.
  __forceinline__ float steps(float x) const {
    x = fminf(fmaxf(x * raise, (LOWEST - zero) * scale), (LOWEST + 255 - zero) * scale);
    return __fadd_rn(ordinary_quotient(x, scale), ROUNDER);
  }

  __forceinline__ float level(float x) const { return steps(x) - (ROUNDER - zero); }
  __forceinline__ T byte(float x) const { return T(__float_as_uint(steps(x) + zero)); }
};

// ---- OP_REACH. Its two numbers are never negative, so they order as integers, and atomics give
// the same bits in any order. Multiprocessors spread over several slots, which start as zeros.

constexpr int REACH_SLOTS = 8;

struct Reaches {
  struct alignas(128) {
    i32 sides[2];
  } slots[REACH_SLOTS];
};

__forceinline__ float load_reach(const Reaches *reaches, u32 side) {
  i32 most = 0;
  EACH (i, REACH_SLOTS) {
    const auto slot = load<2>(reaches->slots[i].sides, 0);
    most = max(most, side ? slot.lanes[1] : slot.lanes[0]);
  }
  return __int_as_float(most);
}

// In a large tensor most elements set no record, and it pays to look first.
template <int COUNT>
__forceinline__ void note_reach(Reaches *reaches, const Lanes<float, COUNT> &x, u64 elements) {
  i32 above = 0, below = 0;
  EACH (i, COUNT) {
    above = max(above, __float_as_int(x.lanes[i]));
    below = max(below, i32(__float_as_uint(x.lanes[i]) ^ 0x80000000));
  }
  u32 multiprocessor, lane;
  asm("mov.u32 %0, %%smid;\nmov.u32 %1, %%laneid;" : "=r"(multiprocessor), "=r"(lane));
  i32 *sides = reaches->slots[multiprocessor % REACH_SLOTS].sides;
  if (elements > 1 << 19) {
    const auto seen = load<2>(sides, 0);
    if (above <= seen.lanes[0] && below <= seen.lanes[1]) return;
  }
  const auto raise = [](i32 *side, i32 value) {
    asm volatile("red.relaxed.gpu.global.max.s32 [%0], %1;" ::"l"(side), "r"(value));
  };
  const u32 active = __activemask(), first = __ffs(active) - 1, last = 31 - __clz(active);
  above = __reduce_max_sync(active, above), below = __reduce_max_sync(active, below);
  if (lane == first || lane == last) raise(sides + (lane != first), lane == first ? above : below);
  if (first == last) raise(sides + 1, below);
}

// ---- Reductions

// Combines a value over each run of `WIDTH` lanes of a warp. All lanes get the same bits.
template <int WIDTH, class Combine>
__forceinline__ float warp_combine(float x, Combine combine) {
  UNROLL
  for (int step = WIDTH / 2; step; step /= 2) x = combine(x, __shfl_xor_sync(~0u, x, step));
  return x;
}

struct Sum {
  __forceinline__ float operator()(float x, float y) const { return x + y; }
};
struct Largest {
  __forceinline__ float operator()(float x, float y) const { return fmaxf(x, y); }
};
