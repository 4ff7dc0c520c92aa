// GroupQueryAttention. The length of each batch entry stays on the device; only the longest total,
// which sizes the new cache, is read on the host.
#include <inttypes.h>

#include "onnx/attending.h"
#include "onnx/ragged.h"
#include "onnx/registry.h"

enum {
  QUERY,
  KEY,
  VALUE,
  PAST_KEY,
  PAST_VALUE,
  LAST_POSITIONS,
  TOTAL_LENGTH,
  COSINES,
  SINES,
  POSITIONS,
  BIAS,
  SINKS,
  KEY_SCALE,
  VALUE_SCALE,
  QUERY_NORM,
  KEY_NORM,
  QUERY_LENGTHS,
  INPUT_COUNT
};

typedef struct {
  Attending a;
  int64_t heads, key_heads, window;
  bool causal, rotary, interleaved, smooth;
  double query_epsilon, key_epsilon;
  Sym *total;
  bool is_prompt;  // nothing is cached yet, and shorter entries are padded on the right
  // int64 [batch, 1]: each entry's length with its new tokens, and its first query's position.
  Node *lengths, *first;
} Decoder;

static Decoder decoder_attributes(Lowering *l) {
  static const char *const unquantized[] = {"NONE", NULL};
  double epsilon = attr_float(l, "qk_norm_epsilon", 1e-6);
  Decoder d = {.a = {.scale = attr_float(l, "scale", 0),
                     .softcap = attr_float(l, "softcap", 0),
                     .zero_rows = ZERO_MASKED_ROWS},
               .heads = attr_int(l, "num_heads", 0),
               .key_heads = attr_int(l, "kv_num_heads", 0),
               .window = attr_int(l, "local_window_size", -1),
               .causal = attr_int(l, "causal", 1),
               .rotary = attr_int(l, "do_rotary", 0),
               .interleaved = attr_int(l, "rotary_interleaved", 0),
               .smooth = attr_int(l, "smooth_softmax", -1) == 1,
               .query_epsilon = attr_float(l, "q_norm_epsilon", epsilon),
               .key_epsilon = attr_float(l, "k_norm_epsilon", epsilon)};
  attr_choice(l, "k_quant_type", unquantized);
  attr_choice(l, "v_quant_type", unquantized);
  if (attr_int(l, "kv_cache_bit_width", 0) || has_input(l, KEY_SCALE) || has_input(l, VALUE_SCALE))
    decline(l, "a quantized cache is not implemented");
  if (attr_int(l, "sliding_window_cache", 0)) decline(l, "sliding_window_cache is not implemented");
  if (attr_int(l, "qk_output", 0) || has_output(l, 3)) decline(l, "qk_output is not implemented");
  if (d.window == 0 || (!d.causal && d.window > 0))
    decline(l, "local_window_size is %" PRId64 " and causal is %d", d.window, d.causal);
  if (min64(d.heads, d.key_heads) < 1 || max64(d.heads, d.key_heads) > MAX_DIMENSION)
    decline(l, "it has %" PRId64 " heads and %" PRId64 " key heads", d.heads, d.key_heads);
  return d;
}

static void take_heads(Lowering *l, Decoder *d) {
  Graph *g = l->g;
  Attending *a = &d->a;
  Node *query = require_rank(g, input(l, QUERY), 3, "the query");
  if (has_input(l, KEY)) {
    a->query = split_heads(g, query, d->heads);
    a->key = split_heads(g, require_rank(g, input(l, KEY), 3, "the key"), d->key_heads);
    a->value = split_heads(g, require_rank(g, input(l, VALUE), 3, "the value"), d->key_heads);
  } else {
    Node *packed = split_heads(g, query, d->heads + 2 * d->key_heads);
    a->query = ir_part(g, packed, 2, 0, d->heads);
    a->key = ir_part(g, packed, 2, d->heads, d->key_heads);
    a->value = ir_part(g, packed, 2, d->heads + d->key_heads, d->key_heads);
  }
  if (has_input(l, QUERY_NORM))
    a->query = ir_norm(g, a->query, input(l, QUERY_NORM), NULL, d->query_epsilon, false);
  if (has_input(l, KEY_NORM))
    a->key = ir_norm(g, a->key, input(l, KEY_NORM), NULL, d->key_epsilon, false);
}

static Node *batch_column(Lowering *l, int index) {
  Shape shape = SHAPE(ir_dim(l->g, input(l, QUERY), 0), sym_int(l->g, 1));
  return ir_reshape(l->g, ir_cast(l->g, input(l, index), I64), shape);
}

static void locate_tokens(Lowering *l, Decoder *d) {
  Graph *g = l->g;
  Sym *queries = ir_dim(g, d->a.query, 1);
  if (guard_less(g, d->total, queries))
    ir_fail(g, "total_sequence_length is %" PRId64 ", but there are %" PRId64 " new tokens",
            d->total->value, queries->value);
  d->is_prompt = !has_input(l, QUERY_LENGTHS) && guard_equal(g, queries, d->total);
  d->lengths = check_count(g, ir_with(g, OP_ADD, batch_column(l, LAST_POSITIONS), 1), d->total,
                           "seqlens_k + 1 is negative or above total_sequence_length");
  Node *added = has_input(l, QUERY_LENGTHS)
                    ? check_count(g, batch_column(l, QUERY_LENGTHS), queries,
                                  "query_seqlens is negative or above the number of new tokens")
                    : ir_sym(g, I64, queries);
  Sym *capacity = has_input(l, PAST_KEY) ? ir_dim(g, input(l, PAST_KEY), 2) : sym_int(g, 0);
  d->first = d->is_prompt
                 ? ir_full(g, I64, SHAPE(sym_int(g, 1), sym_int(g, 1)), 0)
                 : check_count(g, ir_sub(g, d->lengths, added), capacity,
                               "the past length that seqlens_k implies is not in the cache");
}

// The positions of padding are clamped, so that the tables need cover only real tokens.
static void rotate(Lowering *l, Decoder *d) {
  Graph *g = l->g;
  Node *positions = ir_add(g, d->first, ir_iota(g, I64, ir_dim(g, d->a.query, 1)));
  Node *is_real = ir_binary(g, OP_LT, positions, d->lengths), *given = optional_input(l, POSITIONS);
  if (given && d->is_prompt) {
    // ONNX Runtime counts a prompt's positions on from the first that is given.
    positions = ir_add(g, positions, ir_part(g, ir_flatten(g, given, 0, ir_rank(given)), 0, 0, 1));
  } else if (given) {
    positions = given;
  }
  positions =
      ir_select(g, is_real, positions, clamp_below(g, positions, ir_dim(g, input(l, COSINES), 0)));
  Node *cosines = rotary_rows(g, input(l, COSINES), positions);
  Node *sines = rotary_rows(g, input(l, SINES), positions);
  d->a.query = rotate_heads(g, d->a.query, cosines, sines, d->interleaved);
  if (!shape_is_empty(&d->a.key->shape))
    d->a.key = rotate_heads(g, d->a.key, cosines, sines, d->interleaved);
}

// The new cache: each entry's past, its new rows, then zeros. `*heads` becomes its filled part.
static Node *update_cache(Graph *g, const Decoder *d, Node **heads, Node *past) {
  Node *added = swap_heads(g, *heads);
  Sym *zero = sym_int(g, 0), *count = ir_dim(g, added, 2);
  Sym *held = past ? ir_dim(g, require_rank(g, past, 4, "the past"), 2) : zero;
  Shape shape = added->shape;
  shape.dim[2] = sym_max(g, held, d->total);
  bool appends = !guard_is(g, count, 0);
  if (appends && !guard_equal(g, count, ir_dim(g, d->a.query, 1)))
    ir_fail(g, "there are %" PRId64 " new keys or values for %" PRId64 " queries", count->value,
            ir_dim(g, d->a.query, 1)->value);
  if (d->is_prompt && appends)
    return ir_pad(g, added, 2, zero, sym_sub(g, shape.dim[2], count), NULL);
  Node *present = ir_float(g, added->dtype, 0);
  Node *row = ir_sub(g, ir_iota(g, I64, shape.dim[2]), appends ? d->first : d->lengths);
  Node *row_of_head = ir_unsqueeze(g, ir_unsqueeze(g, row, 1), 3);
  if (appends) {
    Node *clamped = clamp_below(g, row, count);
    Node *starts = ir_mul(g, ir_iota_along(g, I64, shape.dim[0], 0, 2), ir_sym(g, I64, count));
    Node *moved = ir_gather(g, ir_flatten(g, *heads, 0, 2), ir_add(g, starts, clamped), 0);
    present = ir_select(g, ir_binary(g, OP_LT, row_of_head, ir_sym(g, I64, count)),
                        swap_heads(g, moved), present);
  }
  if (past)
    present = ir_select(g, ir_with(g, OP_LT, row_of_head, 0),
                        ir_pad(g, past, 2, zero, sym_sub(g, shape.dim[2], held), NULL), present);
  present = ir_broadcast(g, present, shape);
  *heads = swap_heads(g, ir_slice(g, present, 2, zero, d->total, 1));
  return present;
}

static void lower_group_query_attention(Lowering *l) {
  Decoder d = decoder_attributes(l);
  claim(l);
  Graph *g = l->g;
  Attending *a = &d.a;
  d.total = read_sym(l, input(l, TOTAL_LENGTH));
  take_heads(l, &d);
  locate_tokens(l, &d);
  if (d.rotary) rotate(l, &d);
  output(l, 1, update_cache(g, &d, &a->key, optional_input(l, PAST_KEY)));
  output(l, 2, update_cache(g, &d, &a->value, optional_input(l, PAST_VALUE)));
  if (d.causal && d.is_prompt) a->causal_offset = sym_int(g, 0);
  if (!d.causal) attending_restrict(g, a, keys_below(g, d.total, d.lengths));
  attending_window(g, a, d.first, d.window > 0 ? d.window - 1 : -1,
                   d.causal && !d.is_prompt ? 0 : -1);
  if (has_input(l, BIAS))
    attending_add_bias(g, a, ir_slice(g, input(l, BIAS), -1, sym_int(g, 0), d.total, 1));
  a->sinks = optional_input(l, SINKS);
  if (!a->sinks && d.smooth) a->sinks = ir_full(g, F32, SHAPE(sym_int(g, d.heads)), 0);
  output(l, 0, merge_heads(g, attend(g, *a)));
}

const OnnxOp group_query_attention_ops[] = {
    {MICROSOFT, "GroupQueryAttention", 1, 1, INPUT_COUNT, lower_group_query_attention},
    {0},
};
