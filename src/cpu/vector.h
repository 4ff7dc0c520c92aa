// The inner loops. They are written once, in vector_*.h, and compiled for each instruction set.
//
// Elements are worked on as lanes: floats as float32, bool and the integers that fit as int32, and
// the other integers as a Scalar.
#pragma once

#include "base/arena.h"
#include "ir/op.h"

enum { TILE_ROWS = 6, MOST_PANEL_WIDTH = 64, MOST_LANES = 16, MOST_KEY_SIZE = 256 };

// Up to TILE_ROWS rows times a panel of columns.
typedef struct Tile {
  const float *rows[TILE_ROWS];  // spare ones repeat another
  const int64_t *offsets;        // in a row, for each step of the depth
  const float *panel;            // [depth, columns], readable to whole vectors
  int64_t panel_stride, depth;
  const float *start;  // what the sums start from, or NULL
  float *out;
  int64_t start_stride, out_stride;
  int row_count, columns;
  bool is_integer;  // `start` and `out` hold int32
} Tile;

// A PackedWeight in memory.
typedef struct Quantized {
  const uint8_t *bytes, *packed_zeros;
  const float *scales, *zeros;
  int64_t bits, block, blocks;
} Quantized;

// One line of output pixels of a depthwise convolution.
typedef struct DepthwiseLine {
  const float *x, *weight;  // the weight is [taps, channels]
  const int64_t *offsets;   // of each tap in x
  int64_t taps, channels, pixels, pixel_stride;
  float *out;
} DepthwiseLine;

typedef struct TokenRows {
  const float *data;
  int64_t stride;
} TokenRows;

// The gated delta rule over one sequence, for up to a panel's width of the values of one head.
typedef struct DeltaStripe {
  TokenRows query, key, value, decay, beta;  // `beta` may lack data
  int64_t tokens, size, columns;
  int64_t queries, query_head_stride;  // of those that share the head
  float scale, epsilon;
  bool normalizes, by_channel, value_major;
  const float *state;
  float *next_state;  // it may be the same memory
  int64_t state_stride;
  char *out;
  DType out_type;
  int64_t out_token_bytes, out_head_bytes;
  float *updates;
  int64_t captured, updates_stride;
} DeltaStripe;

// One token of the selective scan. The rows are those of channels.
typedef struct ScanToken {
  TokenRows step, rate, value, key, query;
  float *state, *out;
  int64_t channels, size;
  bool exponential;
} ScanToken;

typedef struct VectorCode {
  int lanes, panel_width;

  // Between elements in memory and their lanes.
  void (*widen)(DType dtype, const void *elements, void *out_lanes, int64_t count);
  void (*narrow)(DType dtype, const void *lanes, void *out_elements, int64_t count);
  void (*to_floats)(DType dtype, const void *elements, float *out, int64_t count);  // also bytes
  // These say whether they have the operation. `out` may be an operand.
  bool (*map_floats)(Op op, const void *const *in, void *out, int64_t count);
  bool (*map_words)(Op op, const void *const *in, void *out, int64_t count);
  bool (*map_longs)(Op op, const void *const *in, void *out, int64_t count);

  // Gives the largest of the row.
  float (*softmax)(const float *x, float *out, int64_t count);
  void (*norm)(const float *x, const float *scale, const float *shift, float epsilon, bool centered,
               float *out, int64_t count);

  void (*multiply)(const Tile *tile);
  // `lanes` lines become as many columns of a panel.
  void (*transpose)(const float *const *lines, int64_t depth, float *panel, int64_t panel_stride);
  // Four sums of products.
  void (*dot)(const float *x, const float *const *lines, int64_t depth, float *out_sums);
  void (*depthwise)(const DepthwiseLine *line);

  // Fields from `first`, which BLOCK_UNIT divides. It may write up to the next multiple of that.
  void (*dequantize)(const Quantized *weight, int64_t row, int64_t first, int64_t count,
                     float *out);
  // For 4 bits and blocks of whole pairs of vectors. In each such pair, `x` has its even elements
  // and then its odd ones; it fills the blocks.
  void (*dot_nibbles)(const Quantized *weight, const float *x, int64_t first_row, int64_t rows,
                      float *out_sums);

  void (*gated_delta)(const DeltaStripe *stripe);
  void (*selective_scan)(const ScanToken *token);
} VectorCode;

extern const VectorCode vector_plain, vector_avx2, vector_avx512;

// The best that this processor runs.
const VectorCode *vector_code(void);
