#include "onnx/decoding.h"

#include <inttypes.h>

#include "onnx/quantization.h"
#include "onnx/storage_types.h"

// A uint8 cache holds two int4 values in each byte, raised by this much.
enum { NIBBLE_ZERO = 8 };

static CacheFormat cache_format(Lowering *l, const char *attribute, int cache, int scale) {
  static const char *const kinds[] = {"NONE", "PER_TENSOR", "PER_CHANNEL", NULL};
  bool is_quantized = attr_choice(l, attribute, kinds);
  DType dtype = has_input(l, cache) ? input_type(l, cache) : output_type(l, cache - 2);
  if (!dtype) dtype = input_type(l, 0);
  if (is_quantized ? dtype_is_float(dtype) || !has_input(l, scale) : dtype != input_type(l, 0))
    decline(l, "a cache of %s does not fit %s, the query's type or the scale that is given",
            dtype_name(dtype), attribute);
  return (CacheFormat){dtype, is_quantized ? scale : 0};
}

DecoderHeads decoder_heads(Lowering *l, int first_scale) {
  double epsilon = attr_float(l, "qk_norm_epsilon", 1e-6);
  DecoderHeads d = {.heads = attr_int(l, "num_heads", 0),
                    .key_heads = attr_int(l, "kv_num_heads", 0),
                    .window = attr_int(l, "local_window_size", -1),
                    .rotary = attr_int(l, "do_rotary", 0),
                    .interleaved = attr_int(l, "rotary_interleaved", 0),
                    .query_epsilon = attr_float(l, "q_norm_epsilon", epsilon),
                    .key_epsilon = attr_float(l, "k_norm_epsilon", epsilon),
                    .keys = cache_format(l, "k_quant_type", 3, first_scale),
                    .values = cache_format(l, "v_quant_type", 4, first_scale + 1)};
  if (!d.window) decline(l, "local_window_size is 0");
  if (min64(d.heads, d.key_heads) < 1 || max64(d.heads, d.key_heads) > MAX_DIMENSION)
    decline(l, "it has %" PRId64 " heads and %" PRId64 " key heads", d.heads, d.key_heads);
  return d;
}

void take_heads(Lowering *l, const DecoderHeads *d, int rank, int first_norm, bool has_value,
                Attending *a) {
  Graph *g = l->g;
  Node *query = require_rank(g, input(l, 0), rank, "the query");
  if (has_input(l, 1)) {
    a->query = split_heads(g, query, d->heads);
    a->key = split_heads(g, require_rank(g, input(l, 1), rank, "the key"), d->key_heads);
    if (has_value)
      a->value = split_heads(g, require_rank(g, input(l, 2), rank, "the value"), d->key_heads);
  } else {
    Node *packed = split_heads(g, query, d->heads + (1 + has_value) * d->key_heads);
    a->query = ir_part(g, packed, -2, 0, d->heads);
    a->key = ir_part(g, packed, -2, d->heads, d->key_heads);
    if (has_value) a->value = ir_part(g, packed, -2, d->heads + d->key_heads, d->key_heads);
  }
  if (has_input(l, first_norm))
    a->query = ir_norm(g, a->query, input(l, first_norm), NULL, d->query_epsilon, false);
  if (has_input(l, first_norm + 1))
    a->key = ir_norm(g, a->key, input(l, first_norm + 1), NULL, d->key_epsilon, false);
}

static Node *cache_scale(Lowering *l, CacheFormat format, const Node *rows) {
  Graph *g = l->g;
  Node *scale = input(l, format.scale_input);
  Sym *count = ir_size(g, scale), *size = ir_dim(g, rows, -1);
  if (guard_is(g, count, 1)) return per_tensor(g, scale);
  scale = ir_reshape(g, scale, SHAPE(sym_div(g, count, size), size));
  return ir_broadcast(g, scale, SHAPE(ir_dim(g, rows, -2), size));
}

Node *cache_encode(Lowering *l, CacheFormat format, Node *rows) {
  Graph *g = l->g;
  if (!format.scale_input) return rows;
  Node *scale = cache_scale(l, format, rows);
  if (format.dtype == I8) return quantize(g, rows, scale, NULL, I8);
  if (format.dtype == U8)
    return ir_pack(g, quantize(g, rows, scale, ir_int(g, U8, NIBBLE_ZERO), U4), 4);
  return storage_encode(g, ir_div(g, ir_cast(g, rows, F32), scale), format.dtype,
                        (Encoding){.saturate = true});
}

Node *cache_decode(Lowering *l, CacheFormat format, Node *stored, Sym *size) {
  Graph *g = l->g;
  if (!format.scale_input) return stored;
  bool is_packed = format.dtype == U8;
  Node *values =
      is_packed ? ir_unpack(g, stored, 4, U8, size) : storage_decode(g, stored, format.dtype);
  Quantized q = {values, cache_scale(l, format, values),
                 is_packed ? ir_int(g, U8, NIBBLE_ZERO) : NULL};
  return ir_cast(g, dequantize(g, q), input_type(l, 0));
}
