// Products with weights that are quantized in blocks, and stay packed.
#pragma once

#include "ir/fused.h"

enum { BLOCK_UNIT = 16 };  // divides every block size

// Weight [i, j] stands for (q[i, j] - zero[i, j / block]) * scale[i, j / block], where q is
// unsigned. A row holds `blocks` whole blocks, enough for the depth k; fields from k on are
// padding of any value.
typedef struct PackedWeight {
  int64_t bits;   // 2, 4 or 8
  int64_t block;  // fields in a block: a multiple of BLOCK_UNIT, and mostly a power of two
  Node *bytes;    // uint8 [n, blocks * block * bits / 8]; the low bits of a byte come first
  Node *scales;   // [n, blocks], of the type of the other factor
  // NULL, for 2^(bits - 1); or uint8 [n, ceil(blocks * bits / 8)], packed like the weight; or
  // [n, blocks] of the scales' type.
  Node *zeros;
} PackedWeight;

// x [.., k] times `weight` transposed, plus `bias` [n] or NULL. Sums are kept in float32. The
// operands of OP_PACKED_LINEAR are (x, bytes, scales, zeros?, bias?), and have those exact shapes.
Node *ir_packed_linear(Graph *g, Node *x, PackedWeight weight, Node *bias);

// The parts of an OP_PACKED_LINEAR.
PackedWeight packed_weight(const Node *node);
Node *packed_bias(const Node *node);  // or NULL

// The zero points as float32: [n, blocks], or a scalar.
Node *packed_zeros(Graph *g, PackedWeight weight);

// The block that holds a weight's `block` values along its depth, or all of them if that is 0.
static inline int64_t packed_block(int64_t block, int64_t depth) {
  return block && block <= depth ? block : (int64_t)align_up(depth, BLOCK_UNIT);
}

// The first `count` fields of each row of `bytes`: as U8, or as I8 less half of their range.
Node *packed_fields(Graph *g, Node *bytes, int bits, DType dtype, Sym *count);
// The `bytes` of which `packed_fields` made `x`, or NULL.
Node *bytes_of_fields(const Node *x, int bits);

// (values - zeros) * scales as `dtype`, for a matrix of integers of `bits` bits in int8 or uint8.
// `scales` and `zeros` (or NULL) are matrices with an element for each `block` values along
// `axis`, or one for the whole of that axis if `block` is 0. Along the other axis they broadcast.
// The node marks a weight that a product may take packed; its operands are (values, scales,
// zeros?).
Node *ir_dequantize(Graph *g, Node *values, Node *scales, Node *zeros, DType dtype, int bits,
                    int axis, int64_t block);

Node *decompose_packed_linear(Graph *g, Node *node);
Node *decompose_dequantize(Graph *g, Node *node);
