// Loads that are meant for the caches.
#pragma once

// Brings a line of memory into L2, without waiting for it.
__forceinline__ void prefetch(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// As `copy_async`, but the bytes also stay in L1.
__forceinline__ void copy_async_cached(u32 to, const void *from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

// The same for 8 bytes.
__forceinline__ void copy_eight(u32 to, const void *from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 8 : 0)
               : "memory");
}
