#include "base/counters.h"

Counters counters;

void counters_note_peak(void) {
  int64_t now = counters.device_bytes, peak = counters.peak_device_bytes;
  while (peak < now && !atomic_compare_exchange_weak(&counters.peak_device_bytes, &peak, now))
    continue;
}
