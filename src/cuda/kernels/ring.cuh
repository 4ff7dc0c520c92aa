// A place in a ring of COUNT slots in shared memory, which some threads fill and others empty. Each
// slot has a barrier for either, whose phase is the lap.
#pragma once

// The barriers begin BARRIERS_AT bytes from `base`, and a slot's take BARRIER_BYTES.
template <int COUNT, int BARRIERS_AT = 0, int BARRIER_BYTES = 16>
struct RingPlace {
  u32 base, slot = 0, lap = 0;

  __forceinline__ u32 full() const { return base + BARRIERS_AT + BARRIER_BYTES * slot; }
  __forceinline__ u32 empty() const { return full() + 8; }
  __forceinline__ void advance(int count) {
    if ((slot += count) >= COUNT) slot -= COUNT, lap++;
  }
  __forceinline__ void advance() {
    if (++slot == COUNT) slot = 0, lap++;
  }
};
