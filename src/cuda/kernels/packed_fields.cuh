// Quantized fields as operands of tensor cores. A small integer laid into the low bits of a power
// of two is a float already, and taking that power and the zero point away is exact.
#pragma once

// x * y + z on pairs of H.
template <class H>
__forceinline__ u32 pair_fma(u32 x, u32 y, u32 z) {
  u32 result;
  if constexpr (same_type<H, f16>)
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  return result;
}

// 2^exponent, twice.
template <class H>
constexpr u32 pair_power(int exponent) {
  return (same_type<H, f16> ? (15 + exponent) << 10 : (127 + exponent) << 7) * 0x10001u;
}

constexpr u32 PAIR_SIGNS = 0x80008000;

// word & mask | bits, which the compiler would make two instructions.
__forceinline__ u32 overlay(u32 word, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// Field `pair` of each half of `word`, less `zero`.
template <class H, int FIELD_BITS>
__forceinline__ u32 field_pair(u32 word, int pair, u32 zero) {
  constexpr u32 MASK = ((1 << FIELD_BITS) - 1) * 0x10001u, ONE = pair_power<H>(0);
  const int shift = pair * FIELD_BITS;
  if constexpr (same_type<H, f16>) {
    const int up = shift % 8;  // the field stays where it is in its byte
    const u32 offset = (pair_power<H>(10 - up) | PAIR_SIGNS) + zero * (0x10001u << up);
    return pair_fma<H>(overlay(word >> (shift - up), MASK << up, pair_power<H>(10)),
                       pair_power<H>(-up), offset);
  } else if constexpr (FIELD_BITS < 8) {
    return pair_fma<H>(overlay(word >> shift, MASK, pair_power<H>(7)), ONE,
                       (pair_power<H>(7) | PAIR_SIGNS) + zero * 0x10001u);
  } else {
    // Only seven bits fit. The eighth, in the exponent, turns 128 into 256.
    const u32 low = overlay(word >> shift, 0x7f007f, pair_power<H>(7));
    const u32 high = overlay(word >> shift, 0x800080, pair_power<H>(7));
    const u32 whole = pair_fma<H>(pair_fma<H>(low, ONE, pair_power<H>(8) | PAIR_SIGNS), ONE, high);
    return pair_fma<H>(whole, ONE, (__float_as_uint(-float(zero)) >> 16) * 0x10001u);
  }
}
