// Hopper's own instructions: barriers in shared memory, the bulk copy engine, clusters, and matrix
// products by a warpgroup, which is four warps from a multiple of four. For sm_90a alone.
// Addresses in shared memory are those of `shared_address`.
#pragma once
#include "mma.cuh"

// ---- Barriers, of 8 bytes. A phase ends when all arrivals and all expected bytes are in.

__forceinline__ void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__forceinline__ void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and announces bytes that the copy engine will deliver.
__forceinline__ void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives once the thread's earlier `cp.async` copies have landed.
__forceinline__ void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of a phase, counted from 0, which must be the current one or the one before.
__forceinline__ void barrier_wait(u32 barrier, u32 phase) {
  asm volatile(
      "{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
      "@!done bra again;\n}" ::"r"(barrier),
      "r"(phase & 1)
      : "memory");
}

// The same without waiting.
__forceinline__ bool barrier_has_ended(u32 barrier, u32 phase) {
  u32 has_ended;
  asm volatile(
      "{\n.reg .pred done;\nmbarrier.test_wait.parity.shared.b64 done, [%1], %2;\n"
      "selp.u32 %0, 1, 0, done;\n}"
      : "=r"(has_ended)
      : "r"(barrier), "r"(phase & 1)
      : "memory");
  return has_ended;
}

// A thread calls this after its own writes to shared memory (`barrier_init` too), and before it
// signals, if the copy engine or `wgmma` uses that memory next.
__forceinline__ void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// As __syncthreads, among `threads` threads. `name` is from 1 to 15.
__forceinline__ void sync_threads(int name, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Counts towards `sync_threads`, without waiting.
__forceinline__ void signal_threads(int name, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// True in one lane of a whole warp. The compiler then knows that a single thread runs the branch.
__forceinline__ bool is_elected() {
  u32 elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// ---- The copy engine. One thread starts a copy, whose bytes count at a barrier.

// A CUtensorMap, which must lie in a __grid_constant__ parameter.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

__forceinline__ void prefetch_map(const TensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// One box of a matrix. What lies outside the matrix arrives as zeros, and counts as bytes.
__forceinline__ void copy_box(u32 to, const TensorMap &map, int column, int row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

// The same for data that L2 should give up before any other.
__forceinline__ void copy_last_box(u32 to, const TensorMap &map, int column, int row, u32 barrier) {
  asm volatile(
      "{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], policy;\n}" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

// As `copy_box`, for a matrix whose rows the map reorders within runs of RUN_ROWS.
template <u32 RUN_ROWS>
__forceinline__ void copy_reordered_box(u32 to, const TensorMap &map, int column, int row,
                                        u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, 0, 0, 0, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row / RUN_ROWS), "r"(barrier)
      : "memory");
}

// To the same place and barrier in both blocks of a cluster.
__forceinline__ void copy_box_to_pair(u32 to, const TensorMap &map, int column, int row,
                                      u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(u16(3))
      : "memory");
}

// The address and the size are multiples of 16.
__forceinline__ void prefetch_to_l2(const void *from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// The block's share of such a stretch, by one thread.
__forceinline__ void prefetch_share_to_l2(const char *from, u32 bytes) {
  constexpr u32 PIECE = 4096;
  const u32 blocks = gridDim.x * gridDim.y;
#pragma unroll 1
  for (u32 at = (blockIdx.x * gridDim.y + blockIdx.y) * PIECE; at < bytes; at += blocks * PIECE)
    prefetch_to_l2(from + at, min(PIECE, bytes - at));
}

// The inverse of `load_matrices`.
__forceinline__ void store_matrices(u32 address, const u32 (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

// The inverse of `load_transposed`.
__forceinline__ void store_transposed(u32 address, const u32 (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

// ---- Clusters. A block must not end while another may still read its shared memory.

// Among all threads of the cluster. It also orders their writes to shared memory.
__forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// The same without ordering, so it does not wait for stores to device memory; also in two halves.
__forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
__forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
__forceinline__ void cluster_meet() { cluster_arrive(), cluster_wait(); }

// Comes between `barrier_init` and `cluster_arrive`, if other blocks use the barrier.
__forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The same place in the shared memory of block `rank` of the cluster.
template <class T>
__forceinline__ T *in_block(T *own, u32 rank) {
  T *other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(own), "r"(rank));
  return other;
}

__forceinline__ u32 in_block(u32 own, u32 rank) {
  u32 other;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(other) : "r"(own), "r"(rank));
  return other;
}

// At a barrier that `in_block` has named.
__forceinline__ void barrier_arrive_in_cluster(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// From this block's shared memory, which must last until they have landed, to another block's.
// Addresses and size are multiples of 16.
__forceinline__ void send_bytes(u32 to, u32 from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(to),
      "r"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// ---- Products by a warpgroup
//
// An operand in shared memory is a tile, aligned to 1024 bytes, of rows of 128 bytes of depth whose
// 16-byte chunks are swizzled. One product takes 32 bytes of each row.

constexpr int SWIZZLE_BYTES = 128;

// Where a chunk lies in a tile. It is what CU_TENSOR_MAP_SWIZZLE_128B writes.
__forceinline__ u32 swizzled(u32 row, u32 chunk) {
  return row * SWIZZLE_BYTES + (chunk ^ row % 8) * 16;
}

// Names the tile at `address` for `wgmma`, from byte 32 * `step` of its rows.
__forceinline__ u64 tile_descriptor(u32 address, int step) {
  return u64(0x40000040) << 32 | ((address >> 4 & 0x3fff) + 0x10000 + 2 * step);
}

// Products stand between `wgmma_begin` and `wgmma_commit`, and run in the background.
__forceinline__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most PENDING commits are unfinished.
template <int PENDING>
__forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The parts of the instruction that depend on the types of its operands.
template <class A, class B>
struct WgmmaText;
#define WGMMA_TEXT(A, B, types_, tiles_, registers_)                                    \
  template <>                                                                           \
  struct WgmmaText<A, B> {                                                              \
    static constexpr char types[] = types_, tiles[] = tiles_, registers[] = registers_; \
  };
WGMMA_TEXT(f16, f16, "k16.f32.f16.f16", ", 1, 1, 0, 0", ", 1, 1, 0")
WGMMA_TEXT(bf16, bf16, "k16.f32.bf16.bf16", ", 1, 1, 0, 0", ", 1, 1, 0")
WGMMA_TEXT(float, float, "k8.f32.tf32.tf32", ", 1, 1", ", 1, 1")
WGMMA_TEXT(i8, i8, "k32.s32.s8.s8", " ", " ")
WGMMA_TEXT(i8, u8, "k32.s32.s8.u8", " ", " ")
WGMMA_TEXT(u8, i8, "k32.s32.u8.s8", " ", " ")
WGMMA_TEXT(u8, u8, "k32.s32.u8.u8", " ", " ")

// Operands 0 to 6 are the same at every width, and the sums follow them.
// clang-format off
#define NAMES_4 "%7,%8,%9,%10"
#define NAMES_8 NAMES_4 ",%11,%12,%13,%14"
#define NAMES_12 NAMES_8 ",%15,%16,%17,%18"
#define NAMES_16 NAMES_12 ",%19,%20,%21,%22"
#define NAMES_20 NAMES_16 ",%23,%24,%25,%26"
#define NAMES_24 NAMES_20 ",%27,%28,%29,%30"
#define NAMES_32 NAMES_24 ",%31,%32,%33,%34,%35,%36,%37,%38"
#define NAMES_36 NAMES_32 ",%39,%40,%41,%42"
#define NAMES_40 NAMES_36 ",%43,%44,%45,%46"
#define NAMES_48 NAMES_40 ",%47,%48,%49,%50,%51,%52,%53,%54"
#define NAMES_56 NAMES_48 ",%55,%56,%57,%58,%59,%60,%61,%62"
#define NAMES_60 NAMES_56 ",%63,%64,%65,%66"
#define NAMES_64 NAMES_60 ",%67,%68,%69,%70"
#define NAMES_80 NAMES_64 ",%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86"
#define NAMES_96 NAMES_80 ",%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102"
#define NAMES_104 NAMES_96 ",%103,%104,%105,%106,%107,%108,%109,%110"
#define NAMES_128 NAMES_104 ",%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122" \
  ",%123,%124,%125,%126,%127,%128,%129,%130,%131,%132,%133,%134"
#define SUMS_4(c, i) c(sums[i]), c(sums[i + 1]), c(sums[i + 2]), c(sums[i + 3])
#define SUMS_8(c, i) SUMS_4(c, i), SUMS_4(c, i + 4)
#define SUMS_12(c, i) SUMS_8(c, i), SUMS_4(c, i + 8)
#define SUMS_16(c, i) SUMS_8(c, i), SUMS_8(c, i + 8)
#define SUMS_20(c, i) SUMS_16(c, i), SUMS_4(c, i + 16)
#define SUMS_24(c, i) SUMS_16(c, i), SUMS_8(c, i + 16)
#define SUMS_32(c, i) SUMS_16(c, i), SUMS_16(c, i + 16)
#define SUMS_36(c, i) SUMS_32(c, i), SUMS_4(c, i + 32)
#define SUMS_40(c, i) SUMS_32(c, i), SUMS_8(c, i + 32)
#define SUMS_48(c, i) SUMS_32(c, i), SUMS_16(c, i + 32)
#define SUMS_56(c, i) SUMS_48(c, i), SUMS_8(c, i + 48)
#define SUMS_60(c, i) SUMS_56(c, i), SUMS_4(c, i + 56)
#define SUMS_64(c, i) SUMS_32(c, i), SUMS_32(c, i + 32)
#define SUMS_80(c, i) SUMS_64(c, i), SUMS_16(c, i + 64)
#define SUMS_96(c, i) SUMS_64(c, i), SUMS_32(c, i + 64)
#define SUMS_104(c, i) SUMS_96(c, i), SUMS_8(c, i + 96)
#define SUMS_128(c, i) SUMS_64(c, i), SUMS_64(c, i + 64)
#define WGMMA(count, width, kind, tail, left, ending, constraint)                               \
  if constexpr (COUNT == count)                                                                  \
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %6, 0;\nwgmma.mma_async.sync.aligned.m64n"    \
                 #width "%" #kind " {" NAMES_##count "}, " left ", %5, p%" #tail ";\n}"         \
                 : "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3), "+l"(a), "+l"(b), "+r"(adds),         \
                   SUMS_##count(constraint, 0)                                                   \
                 : "C"(WgmmaText<A, B>::types), "C"(WgmmaText<A, B>::ending));
#define WGMMA_WIDTHS(...)                                                                        \
  WGMMA(4, 8, 11, 12, __VA_ARGS__) WGMMA(8, 16, 15, 16, __VA_ARGS__)                             \
  WGMMA(12, 24, 19, 20, __VA_ARGS__) WGMMA(16, 32, 23, 24, __VA_ARGS__)                          \
  WGMMA(24, 48, 31, 32, __VA_ARGS__) WGMMA(32, 64, 39, 40, __VA_ARGS__)                          \
  WGMMA(40, 80, 47, 48, __VA_ARGS__) WGMMA(48, 96, 55, 56, __VA_ARGS__)                          \
  WGMMA(64, 128, 71, 72, __VA_ARGS__) WGMMA(80, 160, 87, 88, __VA_ARGS__)                        \
  WGMMA(96, 192, 103, 104, __VA_ARGS__) WGMMA(104, 208, 111, 112, __VA_ARGS__)                   \
  WGMMA(20, 40, 27, 28, __VA_ARGS__) WGMMA(36, 72, 43, 44, __VA_ARGS__)                          \
  WGMMA(56, 112, 63, 64, __VA_ARGS__) WGMMA(60, 120, 67, 68, __VA_ARGS__)                        \
  WGMMA(128, 256, 135, 136, __VA_ARGS__)
// clang-format on

template <int COUNT>
constexpr bool is_wgmma_count =
    COUNT == 4 || COUNT == 8 || COUNT == 12 || COUNT == 16 || COUNT == 24 || COUNT == 32 ||
    COUNT == 40 || COUNT == 48 || COUNT == 56 || COUNT == 64 || COUNT == 80 || COUNT == 96 ||
    COUNT == 104 || COUNT == 128 || COUNT == 20 || COUNT == 36 || COUNT == 60;

// sums[64 x 2 COUNT] = a[64 x k] * b[2 COUNT x k] transposed, plus the old sums if `adds`. Float
// counts as TF32, cut short. In warp w of the group, sums[4 j + 2 h + e] is the element in row
// 16 w + 8 h + lane / 4 and column 8 j + 2 (lane % 4) + e.
template <class A, class B = A, class S, int COUNT>
__forceinline__ void wgmma(S (&sums)[COUNT], u64 a, u64 b, u32 adds = 1) {
  static_assert(is_wgmma_count<COUNT>);
  u32 a0 = 0, a1 = 0, a2 = 0, a3 = 0;
  if constexpr (same_type<S, float>) {
    WGMMA_WIDTHS("%4", tiles, "+f")
  } else {
    WGMMA_WIDTHS("%4", tiles, "+r")
  }
}

// The same with each warp's 16 rows of `a` in registers, as for `mma`. They must stay as they are
// until the product has finished.
template <class A, class B = A, int COUNT>
__forceinline__ void wgmma(float (&sums)[COUNT], const u32 (&rows)[4], u64 b, u32 adds = 1) {
  static_assert(is_wgmma_count<COUNT>);
  u32 a0 = rows[0], a1 = rows[1], a2 = rows[2], a3 = rows[3];
  u64 a = 0;
  WGMMA_WIDTHS("{%0,%1,%2,%3}", registers, "+f")
}
