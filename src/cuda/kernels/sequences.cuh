// Sequences whose tokens lie one after another: SEQUENCES of them between BOUNDS, or all of one
// LENGTH from FIRST_TOKEN on.
#pragma once

// `sequence` may be one past the last.
__forceinline__ Index first_token(const Args &a, Index sequence) {
#ifdef BOUNDS
  return BOUNDS[sequence];
#else
  return FIRST_TOKEN + sequence * LENGTH;
#endif
}

// Cut into runs of SIZE tokens, a sequence takes the slots from this one on. With bounds each has
// at least one, and its last may be empty.
template <int SIZE>
__forceinline__ Index first_slot(const Args &a, Index sequence) {
#ifdef BOUNDS
  return first_token(a, sequence) / SIZE + sequence;
#else
  return sequence * ((LENGTH + SIZE - 1) / SIZE);
#endif
}

// The tokens of a slot.
template <int SIZE>
struct Run {
  Index sequence = 0, start, end;  // the whole sequence's tokens
  Index first;
  int count;

  __forceinline__ Run(const Args &a, Index slot) {
#ifdef BOUNDS
    for (Index past = SEQUENCES; past - sequence > 1;) {
      const Index middle = (sequence + past) / 2;
      (first_slot<SIZE>(a, middle) <= slot ? sequence : past) = middle;
    }
#else
    sequence = slot / first_slot<SIZE>(a, 1);
#endif
    start = first_token(a, sequence), end = first_token(a, sequence + 1);
    first = start + (slot - first_slot<SIZE>(a, sequence)) * SIZE;
    count = first < end ? int(min(end - first, Index(SIZE))) : 0;
  }

  // Past the run's end it is the last one, so that loads need no branch.
  __forceinline__ Index token(int place) const { return first + min(place, count - 1); }
};
