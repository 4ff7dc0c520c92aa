// What the two kernels of a sort share. An entry is an element's key and its position, so no two
// entries of a line are equal, and any correct sort of them is stable.
#pragma once

constexpr int ENTRY_WORDS = sizeof(T) == 8 ? 2 : 1;

struct Entry {
  u64 words[ENTRY_WORDS];  // the position is the low half of the last

  __forceinline__ bool operator<(const Entry &other) const {
    constexpr int LAST = ENTRY_WORDS - 1;
    return words[0] < other.words[0] ||
           (LAST && words[0] == other.words[0] && words[LAST] < other.words[LAST]);
  }
};

// An unsigned number that sorts as `x` does. Both zeros are one value, and so are all NaNs, last.
template <class Key, class Number>
__forceinline__ Key key_of(Number x) {
  constexpr Key SIGN = Key(1) << (8 * sizeof(Key) - 1);
  if constexpr (is_float<Number>) {
    const Key size = bit_cast<Key>(x) & ~SIGN;
    return x != x ? ~Key(0) : x < 0 ? SIGN - size : SIGN + size;
  } else {
    return Key(x) ^ (Number(-1) < Number(0) ? SIGN : 0);
  }
}

// With FROM_END the entries are complemented, which reverses their order.
__forceinline__ Entry entry_of(Wide<T> x, u32 position) {
  Entry entry;
  entry.words[ENTRY_WORDS - 1] = position;
  if constexpr (ENTRY_WORDS == 2) entry.words[0] = key_of<u64>(x);
  if constexpr (ENTRY_WORDS == 1) entry.words[0] |= u64(key_of<u32>(x)) << 32;
  EACH (i, FROM_END ? ENTRY_WORDS : 0) entry.words[i] = ~entry.words[i];
  return entry;
}

// Puts an entry at place `rank` of a sorted run, which after the last step is the whole line.
__forceinline__ void deliver(const Args &a, Index line, Index run, Index rank, const Entry &entry) {
  if (rank >= KEPT) return;
#ifdef SORTED
  reinterpret_cast<Entry *>(SORTED)[(line * RUNS + run) * KEPT + rank] = entry;
#else
  const u32 position = entry.words[ENTRY_WORDS - 1];
  write(a, line / INNER, rank, line % INNER, {i64(FROM_END ? ~position : position)});
#endif
}
