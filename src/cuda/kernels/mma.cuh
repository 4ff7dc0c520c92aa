// Warp-wide matrix products on tensor cores, and asynchronous copies, for sm_80 and later.
#pragma once

// c[16 x 8] += a[16 x k] * b[k x 8], where k elements of T are 32 bytes. Float counts as TF32.
template <class T>
__forceinline__ void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define MMA(shape, type)                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (same_type<T, f16>) MMA("m16n8k16", "f16");
  if constexpr (same_type<T, bf16>) MMA("m16n8k16", "bf16");
  if constexpr (same_type<T, float>) MMA("m16n8k8", "tf32");
#undef MMA
}

// The same for bytes, each i8 or u8. Sums wrap.
template <class A, class B>
__forceinline__ void mma(i32 (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define MMA(types)                                                 \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." types               \
      ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (same_type<A, i8> && same_type<B, i8>) MMA("s8.s8");
  if constexpr (same_type<A, i8> && same_type<B, u8>) MMA("s8.u8");
  if constexpr (same_type<A, u8> && same_type<B, i8>) MMA("u8.s8");
  if constexpr (same_type<A, u8> && same_type<B, u8>) MMA("u8.u8");
#undef MMA
}

// The type in which tensor cores sum products of T.
template <class T>
using Accumulator = decltype(widen(T{}) * widen(T{}));

// A thread's part of an operand. Floats are split in two TF32 numbers: the nearest, and the rest.
template <int COUNT>
struct Fragment {
  u32 high[COUNT], low[COUNT];

  __forceinline__ void set(int i, float x) {
    high[i] = (__float_as_uint(x) + 0x1000) & 0xffffe000;
    low[i] = __float_as_uint(x - __uint_as_float(high[i]));
  }

  // From 32 bits of elements of T, as they lie in memory.
  template <class T, bool IS_EXACT>
  __forceinline__ void take(int i, u32 bits) {
    high[i] = bits;
    if constexpr (IS_EXACT) set(i, __uint_as_float(bits));
    if constexpr (!IS_EXACT && same_type<T, float>)
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(__uint_as_float(bits)));
  }
};

// With IS_EXACT, three products give the accuracy of float32. An infinity, or a float that rounds
// to one, then makes the sum NaN.
template <class T, bool IS_EXACT>
__forceinline__ void multiply_add(float (&c)[4], const Fragment<4> &a, const Fragment<2> &b) {
  if constexpr (IS_EXACT) {
    mma<float>(c, a.low, b.high);
    mma<float>(c, a.high, b.low);
  }
  mma<T>(c, a.high, b.high);
}

// PRODUCT_COUNT products' depth of a warp's tile. `left(out, i, k)` gives its i-th 16 rows for
// product k as `mma` takes them, and `right(out, j, k)` its j-th 16 columns in that same form.
template <class A, class B, bool IS_EXACT, int PRODUCT_COUNT, class S, int ROW_BLOCKS,
          int COLUMN_BLOCKS, class Left, class Right>
__forceinline__ void multiply_step(S (&sums)[ROW_BLOCKS][COLUMN_BLOCKS][4], Left left,
                                   Right right) {
  // Tensor cores round their sums towards zero, so exact ones stay short and are added up outside.
  S partial[ROW_BLOCKS][COLUMN_BLOCKS][4] = {}, small[ROW_BLOCKS][COLUMN_BLOCKS][4] = {};
  EACH (k, PRODUCT_COUNT) {
    Fragment<2> columns[COLUMN_BLOCKS];
    Fragment<4> rows;
    u32 bits[4];
    EACH (j, COLUMN_BLOCKS / 2) {
      right(bits, j, k);
      EACH (e, 4) columns[2 * j + e % 2].template take<B, IS_EXACT>(e / 2, bits[e]);
    }
    EACH (i, ROW_BLOCKS) {
      left(bits, i, k);
      EACH (e, 4) rows.take<A, IS_EXACT>(e, bits[e]);
      EACH (j, COLUMN_BLOCKS) {
        if constexpr (IS_EXACT) {
          mma<float>(small[i][j], rows.low, columns[j].high);
          mma<float>(small[i][j], rows.high, columns[j].low);
          mma<float>(partial[i][j], rows.high, columns[j].high);
        } else if constexpr (sizeof(A) == 1) {
          mma<A, B>(sums[i][j], rows.high, columns[j].high);
        } else {
          mma<A>(sums[i][j], rows.high, columns[j].high);
        }
      }
    }
  }
  if constexpr (IS_EXACT)
    EACH (i, ROW_BLOCKS)
      EACH (j, COLUMN_BLOCKS)
        EACH (e, 4) sums[i][j][e] += partial[i][j][e] + small[i][j][e];
}

// Two floats, rounded to half precision.
template <class T>
__forceinline__ u32 pack_pair(float low, float high) {
  u32 pair = 0;
  if constexpr (same_type<T, f16>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  if constexpr (same_type<T, bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Keeps the compiler from moving uses of `sums` across this point, as after `wgmma_wait`.
template <class S, int COUNT>
__forceinline__ void pin(S (&sums)[COUNT]) {
  EACH (i, COUNT) {
    if constexpr (same_type<S, float>) asm volatile("" : "+f"(sums[i])::"memory");
    if constexpr (!same_type<S, float>) asm volatile("" : "+r"(sums[i])::"memory");
  }
}

__forceinline__ u32 shared_address(const void *pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

// Four blocks of 8 rows of 16 bytes; each lane names one row.
__forceinline__ void load_matrices(u32 (&out)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}

// The same with each block of 16-bit elements transposed.
__forceinline__ void load_transposed(u32 (&out)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}

// 16 bytes, or zeros unless `valid`.
__forceinline__ void copy_async(u32 to, const void *from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

__forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
__forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
