#include "runtime/repacking.h"

#include "onnx/storage_types.h"

static bool is_signed(const OnnxTensor *tensor) { return dtype_carrier(tensor->dtype) == I8; }

bool repacking_of(const OnnxNode *dequantize, const OnnxNode *product, Repacking *out_repacking) {
  FOR_EACH (input, dequantize->inputs)
    if (*input && !(*input)->is_constant) return false;
  const OnnxValue *weight = onnx_value(&dequantize->inputs, 0);
  const OnnxTensor *tensor = weight ? &weight->constant : NULL;
  if (!tensor || tensor->rank != 2 || !tensor->bytes || dtype_bits(tensor->dtype) > 8 ||
      tensor->dtype == BOOL || storage_is_float(tensor->dtype))
    return false;
  int depth_axis = onnx_int(product, "transB", 0) != 0;
  int64_t block = onnx_int(dequantize, "block_size", 0), depth = tensor->dims[depth_axis];
  if (block < 0 || block % BLOCK_UNIT ||
      (block && (onnx_int(dequantize, "axis", 1) & 1) != depth_axis))
    return false;
  int64_t fields = (int64_t)align_up(depth, packed_block(block, depth));
  *out_repacking = (Repacking){tensor, depth_axis, tensor->dims[!depth_axis],
                               fields * dtype_bits(tensor->dtype) / 8};
  return true;
}

// A band of rows at a time, so that a transposed weight is read in whole cache lines.
void repack_weight(const Repacking *r, uint8_t *out_zeroed) {
  enum { BAND = 64 };
  const uint8_t *from = r->tensor->data;
  int64_t bits = dtype_bits(r->tensor->dtype), depth = r->tensor->dims[r->depth_axis];
  int64_t row_step = bits * (r->depth_axis ? depth : 1),
          step = bits * (r->depth_axis ? 1 : r->rows);
  unsigned mask = (1U << bits) - 1, flip = is_signed(r->tensor) ? 1U << (bits - 1) : 0;
  for (int64_t top = 0; top < r->rows; top += BAND)
    for (int64_t left = 0; left < depth; left += BAND)
      for (int64_t row = top; row < min64(top + BAND, r->rows); row++)
        for (int64_t i = left; i < min64(left + BAND, depth); i++) {
          size_t at = row * row_step + i * step, to = row * r->row_bytes * 8 + i * bits;
          out_zeroed[to / 8] |= ((from[at / 8] >> at % 8 & mask) ^ flip) << to % 8;
        }
}

Node *repacked_node(Graph *g, const Repacking *r, Constant *data) {
  Node *bytes = ir_constant(g, U8, SHAPE(sym_int(g, r->rows), sym_int(g, r->row_bytes)), data);
  Node *fields =
      packed_fields(g, bytes, dtype_bits(r->tensor->dtype), dtype_carrier(r->tensor->dtype),
                    sym_int(g, r->tensor->dims[r->depth_axis]));
  return ir_move_axis(g, fields, 1, r->depth_axis);
}
