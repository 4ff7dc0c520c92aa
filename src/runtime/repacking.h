// Weights that a DequantizeLinear hands to a product are stored as a packed product takes them, so
// that there is no second copy.
#pragma once

#include "ir/packed.h"
#include "onnx/model.h"

// A row of unsigned fields for each column of the product, padded to whole blocks.
typedef struct Repacking {
  const OnnxTensor *tensor;
  int depth_axis;
  int64_t rows, row_bytes;
} Repacking;

// False if no packed product would take the weight of `dequantize`, whose result `product` takes.
bool repacking_of(const OnnxNode *dequantize, const OnnxNode *product, Repacking *out_repacking);
void repack_weight(const Repacking *repacking, uint8_t *out_zeroed);
// The weight as the model has it.
Node *repacked_node(Graph *g, const Repacking *repacking, Constant *data);
