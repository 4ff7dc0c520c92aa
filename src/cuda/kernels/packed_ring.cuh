// The ring of stages of packed_hopper.cu, and how its weights become operands of tensor cores.
//
// A stage holds STAGE_K of the depth: the input in panels of 128 bytes, then the weights as they
// are packed, then their scales and zero points. With two PARTS, the first half of a tile's weights
// are gates, and the second half what they multiply.
#pragma once
#include "hopper.cuh"
#include "ring.cuh"

constexpr int TILE_N = 128, COLUMNS = TILE_N / PARTS, ROW_BYTES = STAGE_K * BITS / 8;
constexpr int PANEL_BYTES = TILE_M * SWIZZLE_BYTES, INPUT_BYTES = STAGE_K / 64 * PANEL_BYTES;
constexpr int WEIGHT_BYTES = TILE_N * ROW_BYTES;
constexpr int STAGE_BLOCKS = BLOCK < STAGE_K ? STAGE_K / BLOCK : 1;
constexpr u32 ROW_BLOCKS = K / BLOCK, STACK_ROWS = N * (EXPERTS ? EXPERTS : 1);

// Fields of FIELD_BITS, one for each block of weights. Their rows are too short for the copy
// engine, so a warp copies the aligned words that hold them.
template <int FIELD_BITS, int AT>
struct Side {
  static constexpr u32 ROW_BITS = (ROW_BLOCKS * FIELD_BITS + 7) / 8 * 8;
  static constexpr int SPAN = STAGE_BLOCKS * FIELD_BITS;
  static constexpr bool IS_ALIGNED = SPAN >= 32 && ROW_BITS % SPAN == 0;
  static constexpr int UNIT = IS_ALIGNED ? SPAN / 8 : 4;
  static constexpr int UNITS = IS_ALIGNED || SPAN == FIELD_BITS ? 1 : (SPAN + 31) / 32 + 1;
  static constexpr int END = AT + (FIELD_BITS ? TILE_N * UNITS * UNIT : 0);

  static __forceinline__ u64 first_bit(u32 row, u32 step) {
    return u64(row) * ROW_BITS + step * STAGE_K / BLOCK * FIELD_BITS;
  }

  // For the weights from row `first` of their stack.
  static __forceinline__ void fetch(u32 stage, int part, const void *fields, u32 first, u32 step) {
    constexpr u64 BYTES = u64(STACK_ROWS) * ROW_BITS / 8;
    EACH (i, COLUMNS / 32)
      EACH (unit, UNITS) {
        const u32 own = 32 * i + threadIdx.x % 32;
        const u64 at = (first_bit(min(first + own, STACK_ROWS - 1), step) / 8 / UNIT + unit) * UNIT;
        const u32 size = IS_ALIGNED ? UNIT : u32(min(BYTES - min(at, BYTES), u64(UNIT)));
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(
                         stage + AT + ((part * COLUMNS + own) * UNITS + unit) * UNIT),
                     "l"((const char *)fields + (size ? at : 0)), "n"(UNIT), "r"(size)
                     : "memory");
      }
  }

  // The stage's fields for a row of the tile.
  static __forceinline__ Lanes<u16, STAGE_BLOCKS> read(const char *stage, u32 row, u32 first,
                                                       u32 step) {
    const char *own = stage + AT + row * UNITS * UNIT;
    if (IS_ALIGNED && FIELD_BITS == 16) return load<STAGE_BLOCKS>((const u16 *)own, 0);
    const u32 skipped =
        IS_ALIGNED ? 0 : first_bit(min(first + row % COLUMNS, STACK_ROWS - 1), step) % 32;
    Lanes<u16, STAGE_BLOCKS> fields;
    EACH (i, STAGE_BLOCKS) {
      const u32 bit = skipped + i * FIELD_BITS;
      fields.lanes[i] = FIELD_BITS == 16 ? *(const u16 *)(own + bit / 8)
                                         : u8(own[bit / 8]) >> bit % 8 & ((1u << FIELD_BITS) - 1);
    }
    return fields;
  }
};

using Scales = Side < BITS<16 ? 16 : 0, INPUT_BYTES + WEIGHT_BYTES>;
using Zeros = Side<ZERO_BITS, Scales::END>;
static_assert(Zeros::END <= STAGE_BYTES && STAGE_BYTES % 1024 == 0);

struct Ring : RingPlace<STAGES> {
  __forceinline__ u32 offset() const { return HEAD_BYTES + slot * STAGE_BYTES; }
};

// Of a byte in row `own` + `more` of the tile, where `more` is a multiple of 8.
__forceinline__ u32 weight_offset(u32 own, int more, u32 byte) {
  const u32 plain = own * ROW_BYTES;
  return INPUT_BYTES + more * ROW_BYTES + (plain ^ (plain >> 3 & (ROW_BYTES - 16)) ^ byte);
}

// a * b + c, on pairs of T.
__forceinline__ u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  if constexpr (same_type<T, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  if constexpr (same_type<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// A thread's share of one row of weights in a stage. A run is RUN_K of them, of which it has the
// pairs from 8 * i + 2 * (lane % 4) on.
struct WeightRow {
  static constexpr bool IS_QUICK = BITS == 4 && ZERO_BITS < 16;
  Lanes<u16, STAGE_BLOCKS> scales, zeros;
  u32 words[RUN_K / 8];

  __forceinline__ void read_blocks(const char *stage, u32 row, u32 first, u32 step) {
    if (BITS < 16) scales = Scales::read(stage, row, first, step);
    if (ZERO_BITS) zeros = Zeros::read(stage, row, first, step);
  }

  __forceinline__ void read_run(const char *stage, u32 own, int more, int run) {
    EACH (i, IS_QUICK ? RUN_K / 32 : 0) {
      const char *place = stage + weight_offset(own, more, run * RUN_K / 2 + 16 * i);
      const auto loaded = load<4>((const u32 *)place, 0);
      EACH (e, 4) words[4 * i + e] = loaded.lanes[e];
    }
    EACH (i, IS_QUICK ? 0 : RUN_K / 8) {
      const u32 bit = (run * RUN_K + 8 * i + threadIdx.x % 4 * 2) * BITS;
      const char *place = stage + weight_offset(own, more, bit / 8);
      words[i] = BITS == 8 ? *(const u16 *)place : *(const u8 *)place >> bit % 8;
    }
  }

  // A field becomes the low bits of a large number, from which the zero point is taken exactly. So
  // each weight is rounded once.
  __forceinline__ u32 pair(int run, int i) const {
    const u32 word = words[i], part = threadIdx.x % 4, block = (run * RUN_K + 8 * i) / BLOCK;
    const u32 zero = ZERO_BITS ? zeros.lanes[block] : 1 << (BITS - 1);
    if constexpr (IS_QUICK) {
      u32 steps;
      if constexpr (same_type<T, f16>) {
        const u32 large = __byte_perm(word, 0x64, 0x4040 + 0x101 * part) & 0xfff0ff0f;
        // 1 and 1 / 16. As a plain constant, it would be moved to a register at each use.
        steps = multiply_add_pairs(large, 0x2c003c00 + threadIdx.z, 0xd400e400 + zero * 0x100001);
      } else {
        const u32 large = __byte_perm(word, word >> 4, 0x400 + 0x101 * part) & 0xf000f | 0x43004300;
        steps = multiply_add_pairs(large, 0x3f803f80, 0xc300c300 + zero * 0x10001);
      }
      const T scale = {scales.lanes[block]};
      return multiply_add_pairs(steps, bit_cast<u32>(Lanes<T, 2>{scale, scale}), 0x80008000);
    } else {
      float weights[2];
      EACH (e, 2) {
        const float large = __uint_as_float(0x4b000000 | word >> e * BITS & ((1 << BITS) - 1));
        const float steps = ZERO_BITS == 16 ? large - 0x1p23f - widen(T{u16(zero)})
                                            : large - __uint_as_float(0x4b000000 | zero);
        weights[e] = steps * widen(T{scales.lanes[block]});
      }
      return pack_pair<T>(weights[0], weights[1]);
    }
  }
};
