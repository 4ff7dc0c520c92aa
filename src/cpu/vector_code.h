// The table of inner loops for one instruction set, and the vectors that they are written in. The
// including file defines LANES, PANEL_VECTORS, TARGET and TABLE.
#ifndef __clang__
#pragma GCC optimize("O3", "no-strict-aliasing")  // sums stay in registers only when unrolled
#endif

#include <math.h>
#include <string.h>
#if LANES > 4
#include <immintrin.h>
#endif

#include "cpu/vector.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

// Pairs of lanes from the first halves, or the second, of two vectors.
#define PAIRS2(i) (i), (i) + LANES, (i) + 1, (i) + 1 + LANES
#if LANES == 4
#define PAIRS(i) PAIRS2(i)
#elif LANES == 8
#define PAIRS(i) PAIRS2(i), PAIRS2((i) + 2)
#else
#define PAIRS(i) PAIRS2(i), PAIRS2((i) + 2), PAIRS2((i) + 4), PAIRS2((i) + 6)
#endif
INLINE Floats zip_low(Floats a, Floats b) { return __builtin_shufflevector(a, b, PAIRS(0)); }
INLINE Floats zip_high(Floats a, Floats b) {
  return __builtin_shufflevector(a, b, PAIRS(LANES / 2));
}

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats floats_of(Words x) { return __builtin_convertvector(x, Floats); }

INLINE Floats load(const float *from) {
  Floats x;
  memcpy(&x, from, sizeof x);
  return x;
}

// The first `count` lanes, or all if there are more. The others are `rest`.
INLINE Floats load_some(const float *from, int64_t count, float rest) {
  if (count >= LANES) return load(from);
  Floats x = splat(rest);
#if LANES == 16
  x = _mm512_mask_loadu_ps(x, (__mmask16)((1U << count) - 1), from);
#else
  memcpy(&x, from, count * sizeof *from);
#endif
  return x;
}

INLINE void store(float *to, Floats x) { memcpy(to, &x, sizeof x); }

INLINE void store_some(float *to, Floats x, int64_t count) {
  if (count >= LANES) {
    store(to, x);
    return;
  }
#if LANES == 16
  _mm512_mask_storeu_ps(to, (__mmask16)((1U << count) - 1), x);
#else
  memcpy(to, &x, count * sizeof *to);
#endif
}

INLINE Words load_bytes(const uint8_t *from) {
#if LANES == 16
  return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
#elif LANES == 8
  return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
#else
  Bytes bytes;
  memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Words);
#endif
}

INLINE Words choose_words(Words mask, Words a, Words b) { return (mask & a) | (~mask & b); }
INLINE Floats choose(Words mask, Floats a, Floats b) {
  return (Floats)choose_words(mask, (Words)a, (Words)b);
}

INLINE float total(Floats x) {
  UNROLLED for (int width = LANES; width > 1; width /= 2) x = zip_low(x, x) + zip_high(x, x);
  return x[0];
}

#include "cpu/vector_map.h"
#include "cpu/vector_products.h"
#include "cpu/vector_states.h"

const VectorCode TABLE = {
    .lanes = LANES,
    .panel_width = LANES * PANEL_VECTORS,
    .widen = widen,
    .narrow = narrow,
    .to_floats = to_floats,
    .map_floats = map_floats,
    .map_words = map_words,
    .map_longs = map_longs,
    .softmax = softmax,
    .norm = norm,
    .multiply = multiply,
    .transpose = transpose,
    .dot = dot,
    .depthwise = depthwise,
    .dequantize = dequantize,
    .dot_nibbles = dot_nibbles,
    .gated_delta = gated_delta,
    .selective_scan = selective_scan,
};
