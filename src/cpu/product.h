// Matrix products in float32. The left factor is read in place through two layouts, which may be
// the windows of a convolution. The right one is laid out a panel at a time, and is widened or
// dequantized on the way, so no second copy of a weight exists.
#pragma once

#include "cpu/vector.h"
#include "cpu/view.h"

// [depth, columns]. One of its strides is 1; unless it is quantized, and then [columns, depth].
typedef struct Factor {
  const char *data;
  DType dtype;
  int64_t depth_stride, column_stride;
  const Quantized *quantized;
} Factor;

typedef struct Product {
  const VectorCode *code;
  const float *left;
  Layout rows, depth;  // of `left`; merged
  Factor right;
  int64_t columns;
  const float *bias;  // or NULL
  float *out;
  int64_t out_stride;
} Product;

// With a right factor of bytes, the left one holds the values of bytes, and the result is exact
// int32.
//
// The tasks write separate parts of the result.
int64_t product_tasks(const Product *p);
void product_task(const Product *p, int64_t task);
