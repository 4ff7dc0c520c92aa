// For short kernels, in which the first read of an argument would be a large share of the time.
#pragma once

// As await_inputs, once the arguments have been fetched and `known` computed. Left to itself, the
// assembler moves the wait ahead of all arithmetic. The condition always holds.
__forceinline__ void await_inputs_after(const Args &a, u32 known) {
  u64 bits = u64(a.status) | known;
  EACH (i, WORDS) bits |= i % 4 == 3 || i == WORDS - 1 ? u32(a.words[i]) : 0;
  if (bits) await_inputs();
}
