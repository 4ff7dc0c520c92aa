// As much of the Metal Shading Language as our kernels use, for a C++ compiler on a CPU.
//
// Each thread of a threadgroup is a fiber, and runs alone until it must wait for others. Odd
// threadgroups run their threads backwards, so a missing barrier shows as a wrong result. A barrier
// that some threads skip, or an index outside a buffer, fails the launch.
#pragma once

#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#define threadgroup static

using uint = unsigned;
using ushort = unsigned short;
struct uint3 {
  uint x, y, z;
};
struct ulong2 {
  ulong2(long, long) {}
};

using float16_t = _Float16;

struct bfloat16_t {
  uint16_t bits;
  explicit bfloat16_t(float x) {
    const uint32_t whole = __builtin_bit_cast(uint32_t, x);
    bits = x != x ? 0x7fc0 : (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

// Both operands have one type, as Metal would find a mixed call ambiguous.
template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

namespace precise {
inline float exp(float x) { return expf(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline float tanh(float x) { return tanhf(x); }
}  // namespace precise

namespace emulation {

constexpr int LANES = 32, MOST_THREADS = 512, STACK_BYTES = 64 << 10;
enum State { READY, IN_SIMD_GROUP, IN_THREADGROUP, FINISHED };

struct Fiber {
  void *jump[5];
  State state;
  int exchanges;
  char stack[STACK_BYTES];
};

static Fiber fibers[MOST_THREADS];
static void *scheduler[5], (*work)();
static uint group, current;
static bool has_failed;

// The compiler's own jumps, as swapcontext makes a system call each time.
__attribute__((noinline)) static void jump(void **to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void hand_over(void **from, void **to) {
  if (!__builtin_setjmp(from)) jump(to);
}

static void wait(State state) {
  fibers[current].state = state;
  hand_over(fibers[current].jump, scheduler);
}

static void run_fiber() {
  for (;;) wait(FINISHED), work();
}

__attribute__((noinline)) static void create_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibers[current].stack, .ss_size = STACK_BYTES};
  makecontext(&context, run_fiber, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Gives where all lanes have stopped.
static State run_lanes(int first) {
  for (;;) {
    for (int i = 0; i < LANES; i++) {
      current = first + (group % 2 ? LANES - 1 - i : i);
      hand_over(scheduler, fibers[current].jump);
    }
    for (int i = 1; i < LANES; i++) has_failed |= fibers[first + i].state != fibers[first].state;
    if (has_failed || fibers[first].state != IN_SIMD_GROUP) return fibers[first].state;
  }
}

static bool launch(int groups, int threads, void (*kernel)()) {
  work = kernel, has_failed = false;
  for (current = 0; current < uint(threads); current++)
    create_fiber(), fibers[current].exchanges = 0;
  for (group = 0; group < uint(groups); group++)
    for (State state = READY; state != FINISHED && !has_failed;)
      for (int i = 0; i < threads; i += LANES) {
        const State reached = run_lanes(group % 2 ? threads - LANES - i : i);
        has_failed |= i && reached != state;
        state = reached;
      }
  return !has_failed;
}

struct Shared {
  float a[2], b[2];
};

// Gives what each lane of the SIMD-group has brought.
static const Shared *exchange(Shared own) {
  static Shared all[2][MOST_THREADS];
  Shared *side = all[fibers[current].exchanges++ % 2];
  side[current] = own;
  wait(IN_SIMD_GROUP);
  return side + current / LANES * LANES;
}

template <class T>
struct Buffer {
  T *elements;
  size_t count;

  Buffer(void *data, size_t bytes) : elements(static_cast<T *>(data)), count(bytes / sizeof(T)) {}
  T &operator[](size_t index) const {
    has_failed |= index >= count;
    return elements[index < count ? index : 0];
  }
};

// Each lane holds two neighbours in a row of a matrix.
inline int row() { return current % LANES / 4; }
inline int column(int element) { return current % 4 * 2 + element; }

}  // namespace emulation

enum class mem_flags { mem_threadgroup };
inline void threadgroup_barrier(mem_flags) { emulation::wait(emulation::IN_THREADGROUP); }
inline void simdgroup_barrier(mem_flags) { emulation::wait(emulation::IN_SIMD_GROUP); }

inline float simd_shuffle_xor(float x, ushort mask) {
  const emulation::Shared *all = emulation::exchange({{x}});
  return all[emulation::current % emulation::LANES ^ mask].a[0];
}

inline float simd_sum(float x) {
  const emulation::Shared *all = emulation::exchange({{x}});
  float sum = 0;
  for (int i = 0; i < emulation::LANES; i++) sum += all[i].a[0];
  return sum;
}

struct simdgroup_float8x8 {
  float elements[2];
  float *thread_elements() { return elements; }
};

template <class T, int ROWS, int COLUMNS>
simdgroup_float8x8 make_filled_simdgroup_matrix(T x) {
  static_assert(ROWS == 8 && COLUMNS == 8);
  return {{x, x}};
}

inline void simdgroup_load(simdgroup_float8x8 &to, const float *from, long stride,
                           ulong2 /*origin*/ = {0, 0}, bool transposed = false) {
  for (int i = 0; i < 2; i++) {
    const int row = emulation::row(), column = emulation::column(i);
    to.elements[i] = from[transposed ? column * stride + row : row * stride + column];
  }
}

inline void simdgroup_store(simdgroup_float8x8 from, float *to, long stride) {
  for (int i = 0; i < 2; i++)
    to[emulation::row() * stride + emulation::column(i)] = from.elements[i];
}

inline void simdgroup_multiply_accumulate(simdgroup_float8x8 &sum, simdgroup_float8x8 a,
                                          simdgroup_float8x8 b, simdgroup_float8x8 start) {
  const emulation::Shared *all =
      emulation::exchange({{a.elements[0], a.elements[1]}, {b.elements[0], b.elements[1]}});
  for (int k = 0; k < 8; k++)
    for (int i = 0; i < 2; i++)
      start.elements[i] +=
          all[emulation::row() * 4 + k / 2].a[k % 2] * all[k * 4 + emulation::current % 4].b[i];
  sum = start;
}
