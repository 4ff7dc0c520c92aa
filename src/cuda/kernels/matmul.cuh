// One element of each operand of a batched product. An operand that is ACROSS has the depth as its
// outer axis.
#pragma once

__forceinline__ void left_at(const Args &a, Index batch, Index row, Index k, Wide<T> (&out)[1]) {
  left_element(a, LEFT_BATCH(batch), LEFT_ACROSS ? k : row, LEFT_ACROSS ? row : k, out);
}

__forceinline__ void right_at(const Args &a, Index batch, Index k, Index column,
                              Wide<W> (&out)[1]) {
  right_element(a, RIGHT_BATCH(batch), RIGHT_ACROSS ? k : column, RIGHT_ACROSS ? column : k, out);
}
