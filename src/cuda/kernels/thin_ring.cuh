// The ring of STAGES pieces through which a thin layer's weights pass. A layer that streams has
// FETCHERS further warps to keep it full; otherwise the warps that multiply do so.
#pragma once
#include "ring.cuh"
#include "thin_weights.cuh"

// By its number, which counts spans of rounds, then turns, then the rounds of a span.
struct Piece {
  u32 round, turn;

  __forceinline__ explicit Piece(u32 number) {
    constexpr u32 LAST = (ROUNDS - 1) % SPAN + 1;
    const u32 first = number / (SPAN * TURNS) * SPAN, rest = number % (SPAN * TURNS);
    const bool is_last = LAST < SPAN && first + LAST == ROUNDS;
    turn = is_last ? rest / LAST : rest / SPAN;
    round = first + (is_last ? rest % LAST : rest % SPAN);
  }
};

struct Ring {
  static constexpr int STAGE_BYTES = GROUPS * TILE_BYTES, BYTES = STAGES * (STAGE_BYTES + 16);
  static constexpr int HALVES = 2 * GROUPS, SHARERS = FETCHERS ? FETCHERS : WARPS;
  const Args &a;
  char *const shared;
  const u32 warp;
  using Place = RingPlace<STAGES, STAGES * STAGE_BYTES>;
  Place next = at(0);

  __forceinline__ Place at(u32 stage) const { return {shared_address(shared), stage}; }

  __forceinline__ void open() const {
#if HAS_COPY_ENGINE
    for (u32 i = threadIdx.x; i < STAGES; i += THREADS)
      barrier_init(at(i).full(), HALVES), barrier_init(at(i).empty(), WARPS);
    publish_shared();
    __syncthreads();
#endif
  }

  // The warp's share of a piece.
  __forceinline__ void fetch(Piece piece, u32 stage) const {
#pragma unroll 1
    for (u32 half = warp - (FETCHERS ? WARPS : 0); half < HALVES; half += SHARERS) {
      Copies copies{at(stage).full()};
      char *tile = shared + stage * STAGE_BYTES + half / 2 * TILE_BYTES;
#if HAS_COPY_ENGINE
      if (!is_elected()) continue;
#endif
      fetch_half(a, copies, tile, first_output(piece.turn * GROUPS + half / 2), piece.round,
                 half % 2);
#if HAS_COPY_ENGINE
      barrier_expect(copies.barrier, copies.bytes);
#endif
    }
  }

  __forceinline__ void fetch(u32 piece, u32 stage) const {
    if (piece < PIECES) fetch(Piece(piece), stage);
    if (!HAS_COPY_ENGINE) commit_copies();
  }

#if FETCHERS
  // Just enough pieces are on their way to keep device memory busy. The first lap has fewer, as
  // they delay both the end of the kernel ahead and the loads of the input.
  __forceinline__ void stream() {
    Place landed = next;
#pragma unroll 1
    for (u32 number = 0, flying = 0; number < PIECES; number++, next.advance()) {
      const Piece piece(number);
      if (flying < (next.lap ? IN_FLIGHT : FIRST_IN_FLIGHT))
        flying++;
      else
        barrier_wait(landed.full(), landed.lap), landed.advance();
      if (number == NEXT_PIECE) start_next();
      if (next.lap) barrier_wait(next.empty(), next.lap - 1);
      fetch(piece, next.slot);
    }
  }
#endif

  // The warp's item of the next piece.
  __forceinline__ Item read(u32 round, u32 turn) {
#if HAS_COPY_ENGINE
    barrier_wait(next.full(), next.lap);
#else
    await_copies<STAGES == PIECES ? 0 : STAGES - 1>();
    __syncthreads();
#endif
    const u32 group = GROUPS > 1 ? warp / SPLIT : 0;
    Item item;
    item.read(shared + next.slot * STAGE_BYTES + group * TILE_BYTES,
              first_output(turn * GROUPS + group), round, warp % SPLIT);
    return item;
  }

  // Lets that piece's stage be filled again. It comes after the item's products are stored: nothing
  // else would keep the arrival from overtaking the loads. One lane arrives for its warp, as that
  // is faster; racecheck then reports the other lanes' loads.
  __forceinline__ void release() {
    const u32 stage = next.slot, piece = next.lap * STAGES + stage;
    next.advance();
    if (STAGES == PIECES) return;
#if FETCHERS
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(at(stage).empty());
#else
    __syncthreads();
    fetch(piece + STAGES, stage);
#endif
  }
};
