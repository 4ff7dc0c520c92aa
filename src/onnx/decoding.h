// What GroupQueryAttention and PagedAttention share: their heads, and the formats of their caches.
#pragma once

#include "onnx/attending.h"

typedef struct CacheFormat {
  DType dtype;      // of the cache tensor
  int scale_input;  // 0 if the cache is not quantized
} CacheFormat;

typedef struct DecoderHeads {
  int64_t heads, key_heads, window;
  bool rotary, interleaved;
  double query_epsilon, key_epsilon;
  CacheFormat keys, values;
} DecoderHeads;

// The caches are inputs 3 and 4, and their scales those from `first_scale`. It may decline.
DecoderHeads decoder_heads(Lowering *l, int first_scale);

// Sets the query, key and value from inputs 0 to 2, which have this rank and may be packed into the
// first, as [.., heads, size]. Their norms are the inputs from `first_norm`. Without `has_value`,
// the value stays NULL.
void take_heads(Lowering *l, const DecoderHeads *d, int rank, int first_norm, bool has_value,
                Attending *a);

// Between rows [.., heads, size] and the same as a cache holds them.
Node *cache_encode(Lowering *l, CacheFormat format, Node *rows);
Node *cache_decode(Lowering *l, CacheFormat format, Node *stored, Sym *size);
