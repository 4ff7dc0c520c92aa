// Copies between pinned host memory and the device: one tensor, or a table of them.
#include "prelude.cuh"

struct Transfer {
  u8 *to;
  const u8 *from;
  u64 bytes;
};

struct Transfers {
  Transfer single;
  const Transfer *table;  // in host memory, with an entry for each blockIdx.y; or null
};

extern "C" __global__ void transfer(const Transfers transfers) {
  start_next();
  // The table is read across the bus while the kernel ahead still runs.
  __shared__ Transfer shared;
  if (!threadIdx.x) shared = transfers.table ? transfers.table[blockIdx.y] : transfers.single;
  __syncthreads();
  const Transfer t = shared;
  const u64 at = (u64(blockIdx.x) * blockDim.x + threadIdx.x) * sizeof(uint4);
  await_inputs();
  if (at + sizeof(uint4) <= t.bytes && u64(t.to) % sizeof(uint4) == 0) {
    *reinterpret_cast<uint4 *>(t.to + at) = *reinterpret_cast<const uint4 *>(t.from + at);
  } else {
    for (u64 i = at; i < at + sizeof(uint4) && i < t.bytes; i++) t.to[i] = t.from[i];
  }
}
