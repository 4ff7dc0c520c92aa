// The attention operators that ONNX Runtime's transformer optimizer emits: with or without their
// input projection, on padded or packed sequences.
#include <inttypes.h>
#include <math.h>

#include "onnx/attending.h"
#include "onnx/quantization.h"
#include "onnx/registry.h"

static const WeightLayout projection = {1, store_outputs_first};

typedef struct {
  Attending a;
  int64_t heads;
  Ints widths;       // of queries, keys and values; none if they are equal
  double mask_fill;  // added to the scores that a padding mask hides
  bool causal, rotates;
  int64_t rotary_channels;  // 0 for whole heads
} Layer;

// The attributes that only some of the operators have.
enum { HAS_WIDTHS = 1, HAS_CAUSAL = 2, HAS_ROTARY = 4 };

static Layer layer_attributes(Lowering *l, int has) {
  Layer layer = {.a.scale = attr_float(l, "scale", 0),
                 .heads = attr_int(l, "num_heads", 0),
                 .mask_fill = attr_float(l, "mask_filter_value", -10000),
                 .causal = (has & HAS_CAUSAL) && attr_int(l, "unidirectional", 0),
                 .rotates = (has & HAS_ROTARY) && attr_int(l, "do_rotary", 0)};
  if (has & HAS_ROTARY) layer.rotary_channels = attr_int(l, "rotary_embedding_dim", 0);
  if (has & HAS_WIDTHS) layer.widths = attr_ints(l, "qkv_hidden_sizes");
  if (layer.widths.count && layer.widths.count != 3)
    decline(l, "qkv_hidden_sizes has %d entries", layer.widths.count);
  return layer;
}

// ---- Queries, keys and values

// From the three side by side on the last axis.
static void split_projected(Graph *g, Layer *layer, Node *x) {
  Node **parts[] = {&layer->a.query, &layer->a.key, &layer->a.value};
  Sym *start = sym_int(g, 0), *total = ir_dim(g, x, -1);
  for (int i = 0; i < 3; i++) {
    Sym *width =
        layer->widths.count ? sym_int(g, layer->widths.items[i]) : sym_div(g, total, sym_int(g, 3));
    *parts[i] = split_heads(g, ir_slice(g, x, -1, start, width, 1), layer->heads);
    start = sym_add(g, start, width);
  }
  if (!guard_equal(g, start, total))
    ir_fail(g, "a projection of width %" PRId64 " does not split into queries, keys and values",
            total->value);
}

static void project(Lowering *l, Layer *layer, int rank) {
  Graph *g = l->g;
  Node *weight = ir_move_axis(g, require_rank(g, input(l, 1), 2, "the weight"), 0, 1);
  Node *x = require_rank(g, input(l, 0), rank, "the input");
  split_projected(g, layer, ir_linear(g, x, weight, optional_input(l, 2)));
}

// Of [.., heads, count, size].
static Node *packed_part(Graph *g, Node *x, int index) {
  return ir_squeeze(g, ir_part(g, x, -2, index, 1), axis_bit(ir_rank(x) - 2));
}

static void unpack_three(Graph *g, Attending *a, Node *x) {
  a->query = packed_part(g, x, 0);
  a->key = packed_part(g, x, 1);
  a->value = packed_part(g, x, 2);
}

static void split_three(Lowering *l, Layer *layer, int rank) {
  Node **parts[] = {&layer->a.query, &layer->a.key, &layer->a.value};
  for (int i = 0; i < 3; i++)
    *parts[i] = split_heads(l->g, require_rank(l->g, input(l, i), rank, "a query, key or value"),
                            layer->heads);
}

// `bias` holds those of queries, keys and values in turn. The first `count` of them apply.
static void add_biases(Graph *g, Attending *a, Node *bias, int count) {
  Node **parts[] = {&a->query, &a->key, &a->value};
  Sym *start = sym_int(g, 0);
  for (int i = 0; bias && i < count; i++) {
    Shape shape = SHAPE(ir_dim(g, *parts[i], -2), ir_dim(g, *parts[i], -1));
    Sym *width = sym_mul(g, shape.dim[0], shape.dim[1]);
    *parts[i] = ir_add(g, *parts[i], ir_reshape(g, ir_slice(g, bias, 0, start, width, 1), shape));
    start = sym_add(g, start, width);
  }
}

// As in GPT-NeoX: halves of a head turn against each other, at frequencies from a base of 10000.
static void rotate_by_position(Graph *g, Layer *layer, Sym *past) {
  Attending *a = &layer->a;
  int64_t channels =
      layer->rotary_channels ? layer->rotary_channels : guard_value(g, ir_dim(g, a->query, 3));
  Node *exponents = ir_with(g, OP_MUL, ir_iota(g, F32, sym_int(g, channels / 2)),
                            -2 * log(10000) / (double)channels);
  Node *positions =
      ir_add(g, ir_iota_along(g, F32, ir_dim(g, a->query, 1), 0, 2), ir_sym(g, F32, past));
  Node *angles = ir_mul(g, positions, ir_unary(g, OP_EXP, exponents));
  Node *cosines = ir_unary(g, OP_COS, angles), *sines = ir_unary(g, OP_SIN, angles);
  a->query = rotate_heads(g, a->query, cosines, sines, false);
  a->key = rotate_heads(g, a->key, cosines, sines, false);
}

// ---- Caches, as [batch, heads, capacity, size], of which the first `past` rows are filled

static Sym *past_length(Lowering *l, Node *cache, Node *length) {
  if (!cache) return sym_int(l->g, 0);
  return length ? read_sym(l, length) : ir_dim(l->g, cache, -2);
}

// Each beam reads each row from the beam that `sources`, [batch, beams, capacity], names.
static Node *follow_beams(Graph *g, Node *filled, Node *sources) {
  Sym *const *dim = filled->shape.dim;
  Sym *beams = ir_dim(g, require_rank(g, sources, 3, "cache_indirection"), 1);
  sources = check_position(g, ir_slice(g, sources, 2, sym_int(g, 0), dim[2], 1), beams);
  Node *first =
      ir_mul(g, ir_iota_along(g, I64, ir_dim(g, sources, 0), 0, 3), ir_sym(g, I64, beams));
  Node *entries = ir_reshape(g, ir_add(g, first, sources), SHAPE(dim[0], dim[2]));
  Node *rows = ir_add(g, ir_mul(g, entries, ir_sym(g, I64, dim[2])), ir_iota(g, I64, dim[2]));
  return swap_heads(g, ir_gather(g, ir_flatten(g, swap_heads(g, filled), 0, 2), rows, 0));
}

// Puts the past before `*heads`, and gives the new cache. A shared one keeps its capacity.
static Node *extend(Graph *g, Node **heads, Node *cache, Sym *past, bool shared, Node *beams) {
  Node *added = swap_heads(g, *heads);
  if (!cache) return added;
  Node *filled = ir_slice(g, require_rank(g, cache, 4, "the past"), 2, sym_int(g, 0), past, 1);
  Node *present = ir_concat2(g, filled, added, 2);
  *heads = swap_heads(g, beams ? ir_concat2(g, follow_beams(g, filled, beams), added, 2) : present);
  if (!shared) return present;
  Sym *total = ir_dim(g, present, 2), *room = sym_sub(g, ir_dim(g, cache, 2), total);
  if (guard_negative(g, room))
    ir_fail(g, "a cache of shape %s cannot hold %" PRId64 " tokens", shape_text(g, &cache->shape),
            total->value);
  return ir_concat2(g, present, ir_slice(g, cache, 2, total, room, 1), 2);
}

// ---- Masks

// A vector holds the end of each batch entry's keys, and with twice as many elements their starts.
static Node *unpadded_keys(Graph *g, const Attending *a, Node *mask, Sym *past) {
  Sym *batch = ir_dim(g, a->query, 0), *queries = ir_dim(g, a->query, 1), *zero = sym_int(g, 0);
  Sym *keys = ir_dim(g, a->key, 1);
  if (ir_rank(mask) == 1) {
    Node *kept = keys_below(g, keys, ir_slice(g, mask, 0, zero, batch, 1));
    if (!guard_equal(g, ir_dim(g, mask, 0), sym_times(g, batch, 2))) return kept;
    Node *leading = keys_below(g, keys, ir_slice(g, mask, 0, batch, batch, 1));
    return ir_binary(g, OP_AND, kept, ir_unary(g, OP_NOT, leading));
  }
  if (ir_rank(mask) == 4)
    mask = ir_slice(g, ir_slice(g, mask, 2, past, queries, 1), 3, zero, keys, 1);
  while (ir_rank(mask) < 4) mask = ir_unsqueeze(g, mask, 1);
  return ir_binary(g, OP_LT, ir_int(g, mask->dtype, 0), mask);
}

static Node *attend_padded(Graph *g, Layer *layer, Node *mask, Node *bias, Sym *past) {
  Attending *a = &layer->a;
  if (mask)
    attending_add_bias(g, a,
                       ir_select(g, unpadded_keys(g, a, mask, past), ir_float(g, F32, 0),
                                 ir_float(g, F32, layer->mask_fill)));
  attending_add_bias(g, a, bias);
  if (layer->causal && !guard_is(g, ir_dim(g, a->query, 1), 1)) a->causal_offset = past;
  return merge_heads(g, attend(g, *a));
}

// ---- Operators on padded sequences

// `cache` stacks those of keys and values.
static void output_self_attention(Lowering *l, Layer *layer, Node *mask, Node *bias, Node *cache,
                                  Node *length) {
  Graph *g = l->g;
  Sym *past = past_length(l, cache, length);
  if (layer->rotates) rotate_by_position(g, layer, past);
  Node **parts[] = {&layer->a.key, &layer->a.value}, *present[2];
  for (int i = 0; i < 2; i++) {
    Node *own = cache ? ir_flatten(g, ir_part(g, cache, 0, i, 1), 0, 2) : NULL;
    present[i] = ir_unsqueeze(g, extend(g, parts[i], own, past, length, NULL), 0);
  }
  output(l, 0, attend_padded(g, layer, mask, bias, past));
  if (has_output(l, 1)) output(l, 1, ir_concat(g, present, 2, 0));
}

static void lower_attention(Lowering *l) {
  Layer layer = layer_attributes(l, HAS_WIDTHS | HAS_CAUSAL | HAS_ROTARY);
  bool shared = attr_int(l, "past_present_share_buffer", 0) && has_input(l, 4);
  claim(l);
  project(l, &layer, 3);
  output_self_attention(l, &layer, optional_input(l, 3), optional_input(l, 5), optional_input(l, 4),
                        shared ? input(l, 6) : NULL);
}

static void lower_quantized_attention(Lowering *l) {
  Layer layer = layer_attributes(l, HAS_CAUSAL | HAS_ROTARY);
  if (attr_int(l, "past_present_share_buffer", 0))
    decline(l, "it shares its cache, but has no input for the past length");
  claim(l);
  Graph *g = l->g;
  Quantized x = {require_rank(g, input(l, 0), 3, "the input"), input(l, 3), optional_input(l, 6)};
  Quantized weight = {require_rank(g, input(l, 1), 2, "the weight"), input(l, 4),
                      optional_input(l, 7)};
  Node *projected = ir_add(g, quantized_product(g, x, weight), ir_cast(g, input(l, 2), F32));
  split_projected(g, &layer, ir_cast(g, projected, output_type(l, 0)));
  output_self_attention(l, &layer, optional_input(l, 5), NULL, optional_input(l, 8), NULL);
}

static void take_heads(Lowering *l, Layer *layer) {
  Graph *g = l->g;
  Attending *a = &layer->a;
  bool is_cached = has_input(l, 1) && ir_rank(input(l, 1)) == 4;  // biases and all
  if (!has_input(l, 1)) {
    unpack_three(g, a, require_rank(g, input(l, 0), 5, "a query without a key"));
  } else if (ir_rank(input(l, 1)) > 3) {
    a->query = split_heads(g, require_rank(g, input(l, 0), 3, "the query"), layer->heads);
    a->key = is_cached ? swap_heads(g, input(l, 1)) : packed_part(g, input(l, 1), 0);
    a->value = is_cached ? swap_heads(g, input(l, 2)) : packed_part(g, input(l, 1), 1);
  } else {
    split_three(l, layer, 3);
  }
  add_biases(g, a, optional_input(l, 3), is_cached ? 1 : 3);
}

static void lower_multi_head_attention(Lowering *l) {
  Layer layer = layer_attributes(l, HAS_CAUSAL);
  if (has_input(l, 6) != has_input(l, 7)) decline(l, "it has only one of past_key and past_value");
  claim(l);
  Graph *g = l->g;
  Node *beams = optional_input(l, 9), *scores[SCORE_STAGES];
  Sym *past = past_length(l, optional_input(l, 6), optional_input(l, 8));
  take_heads(l, &layer);
  output(l, 1, extend(g, &layer.a.key, optional_input(l, 6), past, has_input(l, 8), beams));
  output(l, 2, extend(g, &layer.a.value, optional_input(l, 7), past, has_input(l, 8), beams));
  if (has_output(l, 3)) layer.a.out_scores = scores;
  output(l, 0, attend_padded(g, &layer, optional_input(l, 4), optional_input(l, 5), past));
  if (has_output(l, 3)) output(l, 3, ir_cast(g, scores[SCORES_MASKED], output_type(l, 3)));
}

// ---- Operators on packed sequences

// The heads are [tokens, heads, size]. From input `first` on come each token's place in the padded
// batch, where each sequence starts, and a bias. Padding repeats the last token, and is hidden.
static void output_packed_attention(Lowering *l, Attending a, int first) {
  Graph *g = l->g;
  Node *places = require_rank(g, input(l, first), 2, "token_offset");
  Node *bounds = ir_cast(g, require_rank(g, input(l, first + 1), 1, "the cumulative length"), I64);
  Sym *batch = ir_dim(g, places, 0), *length = ir_dim(g, places, 1), *zero = sym_int(g, 0);
  Sym *tokens = ir_dim(g, a.query, 0);
  if (guard_is(g, tokens, 0)) {
    output(l, 0, merge_heads(g, a.value));
    return;
  }
  Node *starts = ir_unsqueeze(g, ir_slice(g, bounds, 0, zero, batch, 1), 1);
  Node *ends = ir_unsqueeze(g, ir_slice(g, bounds, 0, sym_int(g, 1), batch, 1), 1);
  Node *last = ir_with(g, OP_MAX, ir_with(g, OP_SUB, ends, 1), 0);
  Node *rows = ir_binary(g, OP_MIN, ir_add(g, starts, ir_iota(g, I64, length)), last);
  Node **parts[] = {&a.query, &a.key, &a.value};
  for (int i = 0; i < 3; i++)
    *parts[i] = ir_gather(g, *parts[i], check_position(g, rows, ir_dim(g, *parts[i], 0)), 0);
  attending_restrict(g, &a, keys_below(g, length, ir_sub(g, ends, starts)));
  attending_add_bias(g, &a, optional_input(l, first + 2));
  Node *padded = ir_flatten(g, merge_heads(g, attend(g, a)), 0, 2);
  places = ir_slice(g, ir_flatten(g, places, 0, 2), 0, zero, tokens, 1);
  output(l, 0, ir_gather(g, padded, check_position(g, places, ir_dim(g, padded, 0)), 0));
}

static void lower_packed_attention(Lowering *l) {
  Layer layer = layer_attributes(l, HAS_WIDTHS);
  claim(l);
  project(l, &layer, 2);
  output_packed_attention(l, layer.a, 3);
}

static void lower_packed_multi_head_attention(Lowering *l) {
  Layer layer = layer_attributes(l, 0);
  claim(l);
  if (has_input(l, 1)) {
    split_three(l, &layer, 2);
  } else {
    unpack_three(l->g, &layer.a, require_rank(l->g, input(l, 0), 4, "a query without a key"));
  }
  add_biases(l->g, &layer.a, optional_input(l, 3), 3);
  output_packed_attention(l, layer.a, 4);
}

// The places of all tokens come first, in order, and then those of the padding.
static void lower_remove_padding(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  Node *x = require_rank(g, input(l, 0), 3, "the input");
  Sym *batch = ir_dim(g, x, 0), *length = ir_dim(g, x, 1), *zero = sym_int(g, 0);
  Node *counts = ir_reshape(g, input(l, 1), SHAPE(batch));
  counts = ir_cast(g, check_position(g, counts, sym_plus(g, length, 1)), I32);
  Sym *tokens = read_sym(l, ir_reduce(g, OP_ADD, counts, axis_bit(0)));
  Node *is_padding = ir_cast(g, ir_unary(g, OP_NOT, keys_below(g, length, counts)), I32);
  Node *places = ir_argsort(g, ir_flatten(g, is_padding, 0, 4), 0);
  output(l, 0, ir_gather(g, ir_flatten(g, x, 0, 2), ir_slice(g, places, 0, zero, tokens, 1), 0));
  output(l, 1, ir_reshape(g, ir_cast(g, places, I32), SHAPE(batch, length)));
  output(l, 2,
         ir_pad(g, ir_cumulate(g, OP_ADD, counts, 0, false, false), 0, sym_int(g, 1), zero, NULL));
  output(l, 3, ir_reduce(g, OP_MAX, counts, axis_bit(0)));
}

static void lower_restore_padding(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  Node *x = require_rank(g, input(l, 0), 2, "the input");
  Node *offsets = require_rank(g, input(l, 1), 2, "token_offset");
  Node *places = ir_slice(g, ir_flatten(g, offsets, 0, 2), 0, sym_int(g, 0), ir_dim(g, x, 0), 1);
  Sym *rows = ir_size(g, offsets), *width = ir_dim(g, x, 1);
  Node *padded = ir_scatter(g, SCATTER_REPLACE, ir_full(g, x->dtype, SHAPE(rows, width), 0),
                            check_position(g, places, rows), x);
  output(l, 0, ir_reshape(g, padded, SHAPE(ir_dim(g, offsets, 0), ir_dim(g, offsets, 1), width)));
}

const OnnxOp multi_head_attention_ops[] = {
    {MICROSOFT, "Attention", 1, 1, 7, lower_attention, .weight = &projection},
    {MICROSOFT, "QAttention", 1, 1, 9, lower_quantized_attention, .weight = &projection},
    {MICROSOFT, "MultiHeadAttention", 1, 1, 10, lower_multi_head_attention},
    {MICROSOFT, "PackedAttention", 1, 1, 6, lower_packed_attention, .weight = &projection},
    {MICROSOFT, "PackedMultiHeadAttention", 1, 1, 7, lower_packed_multi_head_attention},
    {MICROSOFT, "RemovePadding", 1, 1, 2, lower_remove_padding},
    {MICROSOFT, "RestorePadding", 1, 1, 2, lower_restore_padding},
    {0},
};
