// GroupQueryAttention. The length of each batch entry stays on the device; only the longest total,
// which sizes the new cache, is read on the host.
#include <inttypes.h>
#include <math.h>

#include "ir/cached_attention.h"
#include "onnx/decoding.h"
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
  DecoderHeads heads;
  bool causal, smooth, slides;
  int64_t shown_scores;
  Sym *total;
  Sym *capacity;   // of the new cache
  bool is_prompt;  // nothing is cached yet, and shorter entries are padded on the right
  // int64 [batch, 1]: each entry's length with its new tokens, and its first query's position.
  Node *lengths, *first;
  LateNorm norms[2];
} Decoder;

static Decoder decoder_attributes(Lowering *l) {
  Decoder d = {.a = {.scale = attr_float(l, "scale", 0),
                     .softcap = attr_float(l, "softcap", 0),
                     .zero_rows = ZERO_MASKED_ROWS},
               .heads = decoder_heads(l, KEY_SCALE),
               .causal = attr_int(l, "causal", 1),
               .smooth = attr_int(l, "smooth_softmax", -1) == 1,
               .slides = attr_int(l, "sliding_window_cache", 0),
               .shown_scores = attr_int(l, "qk_output", 0)};
  int64_t bits = attr_int(l, "kv_cache_bit_width", 0), window = d.heads.window;
  if ((bits == 4) != (d.heads.keys.dtype == U8) || (bits == 4) != (d.heads.values.dtype == U8))
    decline(l, "kv_cache_bit_width is %" PRId64 ", but a cache is uint8 just if that is 4", bits);
  if (window > 0 ? !d.causal : d.slides)
    decline(l, "local_window_size is %" PRId64 ", causal %d and sliding_window_cache %d", window,
            d.causal, d.slides);
  if (has_output(l, 3) && (d.slides || d.shown_scores < 1 || d.shown_scores > 2))
    decline(l, "output_qk needs a qk_output of 1 or 2, and a cache that does not slide");
  return d;
}

static Node *batch_column(Lowering *l, int index) {
  Shape shape = SHAPE(ir_dim(l->g, input(l, QUERY), 0), sym_int(l->g, 1));
  return ir_reshape(l->g, ir_cast(l->g, input(l, index), I64), shape);
}

// The total is compared as a tensor, so that no kernel's arguments change from token to token.
static Node *checked_lengths(Lowering *l) {
  Graph *g = l->g;
  Node *lengths = ir_with(g, OP_ADD, batch_column(l, LAST_POSITIONS), 1);
  Node *total = ir_reshape(g, ir_cast(g, input(l, TOTAL_LENGTH), I64), SCALAR_SHAPE);
  Node *ok = lies_between(g, lengths, ir_int(g, I64, 0), total);
  return ir_check(g, lengths, ok, 0, "seqlens_k + 1 is negative or above total_sequence_length",
                  NULL);
}

static void locate_tokens(Lowering *l, Decoder *d) {
  Graph *g = l->g;
  Sym *queries = ir_dim(g, d->a.query, 1);
  if (guard_is(g, queries, 1)) queries = sym_int(g, 1);  // much of a single step then folds away
  if (guard_less(g, d->total, queries))
    ir_fail(g, "total_sequence_length is %" PRId64 ", but there are %" PRId64 " new tokens",
            d->total->value, queries->value);
  d->is_prompt = !has_input(l, QUERY_LENGTHS) && guard_equal(g, queries, d->total);
  d->lengths = checked_lengths(l);
  Node *added = has_input(l, QUERY_LENGTHS)
                    ? check_count(g, batch_column(l, QUERY_LENGTHS), queries,
                                  "query_seqlens is negative or above the number of new tokens")
                    : ir_sym(g, I64, queries);
  Sym *held = has_input(l, PAST_KEY)
                  ? ir_dim(g, require_rank(g, input(l, PAST_KEY), 4, "the past"), 2)
                  : sym_int(g, 0);
  if (d->slides && guard_less(g, held, sym_int(g, d->heads.window)))
    ir_fail(g, "a cache of %" PRId64 " rows cannot hold the window", held->value);
  d->capacity = d->slides || !guard_less(g, held, d->total) ? held : d->total;
  Sym *most = d->slides ? d->total : sym_min(g, held, sym_sub(g, d->capacity, queries));
  d->first = d->is_prompt
                 ? ir_full(g, I64, d->lengths->shape, 0)
                 : check_count(g, ir_sub(g, d->lengths, added), most,
                               "the past length that seqlens_k implies is not in the cache");
}

// The positions of padding are clamped, so that the tables need cover only real tokens.
static Node *table_rows(Lowering *l, const Decoder *d, int index) {
  Graph *g = l->g;
  Node *table = input(l, index), *positions = d->first, *given = optional_input(l, POSITIONS);
  Sym *queries = ir_dim(g, d->a.query, 1), *rows = ir_dim(g, table, 0);
  if (!sym_is(queries, 1)) positions = ir_add(g, positions, ir_iota(g, I64, queries));
  if (!given && ir_rank(table) == 2 && !d->slides && !guard_less(g, rows, d->capacity))
    return ir_gather(g, table, positions, 0);  // whatever fits the cache is in range
  Node *is_real = ir_binary(g, OP_LT, positions, d->lengths);
  if (given && d->is_prompt) {
    // ONNX Runtime counts a prompt's positions on from the first that is given.
    positions = ir_add(g, positions, ir_part(g, ir_flatten(g, given, 0, ir_rank(given)), 0, 0, 1));
  } else if (given) {
    positions = given;
  }
  if (d->is_prompt || has_input(l, QUERY_LENGTHS))
    positions = ir_select(g, is_real, positions, clamp_index(g, positions, rows));
  return rotary_rows(g, table, positions);
}

// The norm that made `heads`, if each head is a row of it.
static const Node *norm_of_heads(Graph *g, const Node *heads) {
  const Node *norm = heads->op == OP_RESHAPE ? heads->in[0] : heads;
  bool fits = norm->op == OP_NORM && !norm->attrs.norm.centered && !norm->attrs.norm.shifted &&
              sym_same(ir_dim(g, norm, -1), ir_dim(g, heads, -1));
  return fits ? norm : NULL;
}

static void rotate(Lowering *l, Decoder *d) {
  Graph *g = l->g;
  Node *cosines = table_rows(l, d, COSINES), *sines = table_rows(l, d, SINES);
  Node **heads[] = {&d->a.query, &d->a.key};
  for (int i = 0; i < 2 && !(i && shape_is_empty(&d->a.key->shape)); i++) {
    const Node *norm = norm_of_heads(g, *heads[i]);
    if (norm) {
      Node *raw = ir_reshape(g, norm->in[0], (*heads[i])->shape);
      Node *gain = norm->attrs.norm.scaled ? norm->in[1] : NULL;
      d->norms[i] = (LateNorm){rotate_widened(g, raw, gain, cosines, sines, d->heads.interleaved),
                               raw, norm->attrs.norm.epsilon};
    }
    *heads[i] = rotate_heads(g, *heads[i], cosines, sines, d->heads.interleaved);
  }
}

// The past at input `index`, which must fit the `added` rows, in the layout of caches.
static Node *past_input(Lowering *l, const Decoder *d, int index, const Node *added) {
  Graph *g = l->g;
  Sym *const *dim = added->shape.dim;
  Sym *count = dim[1], *queries = ir_dim(g, d->a.query, 1);
  if (!guard_equal(g, count, queries) && (d->slides || !guard_is(g, count, 0)))
    ir_fail(g, "there are %" PRId64 " new keys or values for %" PRId64 " queries", count->value,
            queries->value);
  Sym *held = has_input(l, PAST_KEY) ? ir_dim(g, input(l, PAST_KEY), 2) : sym_int(g, 0);
  Shape shape = SHAPE(ir_dim(g, d->a.query, 0), dim[2], held, dim[3]);
  Node *past = has_input(l, PAST_KEY) ? input(l, index) : ir_full(g, added->dtype, shape, 0);
  if (!shape_guard_equal(g, &past->shape, &shape) || !guard_equal(g, dim[0], shape.dim[0]))
    ir_fail(g, "a past of shape %s does not fit new rows of shape %s", shape_text(g, &past->shape),
            shape_text(g, &added->shape));
  return past;
}

static Node *rows_below(Graph *g, Node *rows, Node *limits) {
  return zero_unless(g, ir_binary(g, OP_LT, ir_iota(g, I64, ir_dim(g, rows, 1)), limits), rows);
}

// A cache with room changes in its new rows alone, so it can be updated in place. One that grows
// has zeros after each entry's rows.
static Node *append(Graph *g, const Decoder *d, Node *past, Node *added) {
  Sym *zero = sym_int(g, 0), *held = ir_dim(g, past, 2), *count = ir_dim(g, added, 1);
  if (!sym_same(held, d->capacity)) {
    past =
        swap_heads(g, rows_below(g, swap_heads(g, past), sym_is(count, 0) ? d->lengths : d->first));
    past = ir_pad(g, past, 2, zero, sym_sub(g, d->capacity, held), NULL);
  }
  Sym *const *dim = past->shape.dim;
  Node *starts = ir_mul(g, ir_iota(g, I64, sym_mul(g, dim[0], dim[1])), ir_sym(g, I64, dim[2]));
  starts = ir_add(g, ir_reshape(g, starts, SHAPE(dim[0], dim[1])), d->first);
  Node *rows = ir_add(g, ir_unsqueeze(g, starts, 2), ir_iota(g, I64, count));
  Node *flat = ir_scatter(g, SCATTER_REPLACE, ir_flatten(g, past, 0, 3), ir_flatten(g, rows, 0, 3),
                          ir_flatten(g, swap_heads(g, added), 0, 3));
  return ir_reshape(g, flat, past->shape);
}

static Node *output_cache(Lowering *l, const Decoder *d, int index, Node *added) {
  Node *present = append(l->g, d, past_input(l, d, index, added), added);
  output(l, index - PAST_KEY + 1, present);
  return present;
}

// Outputs the new cache, and gives the rows that the queries may see. Those past an entry's length
// may hold anything, and become zeros.
static Node *update_cache(Lowering *l, const Decoder *d, int index, CacheFormat format,
                          Node *rows) {
  Graph *g = l->g;
  Node *present = output_cache(l, d, index, cache_encode(l, format, rows));
  if (d->is_prompt && !format.scale_input && !shape_is_empty(&rows->shape)) return rows;
  Node *filled = swap_heads(g, ir_slice(g, present, 2, sym_int(g, 0), d->total, 1));
  return rows_below(g, cache_decode(l, format, filled, ir_dim(g, rows, 3)), d->lengths);
}

static void attend_to_whole_cache(Lowering *l, Decoder *d) {
  Graph *g = l->g;
  Attending *a = &d->a;
  a->key = update_cache(l, d, PAST_KEY, d->heads.keys, a->key);
  a->value = update_cache(l, d, PAST_VALUE, d->heads.values, a->value);
  if (d->causal && d->is_prompt) a->causal_offset = sym_int(g, 0);
  if (!d->causal) attending_restrict(g, a, keys_below(g, d->total, d->lengths));
  attending_window(g, a, d->first, d->heads.window > 0 ? d->heads.window - 1 : -1,
                   d->causal && !d->is_prompt ? 0 : -1);
  if (has_input(l, BIAS))
    attending_add_bias(g, a, ir_slice(g, input(l, BIAS), -1, sym_int(g, 0), d->total, 1));
}

static bool attends_in_place(Lowering *l, const Decoder *d) {
  return !d->slides && !d->heads.keys.scale_input && !d->heads.values.scale_input &&
         !has_input(l, BIAS) && !has_output(l, 3) && !shape_is_empty(&d->a.query->shape) &&
         (d->causal || !d->is_prompt);
}

static Node *attend_in_place(Lowering *l, const Decoder *d) {
  Graph *g = l->g;
  const Attending *a = &d->a;
  bool appends = !shape_is_empty(&a->key->shape);
  Node *first = ir_flatten(g, d->first, 0, 2), *lengths = d->lengths;
  if (appends && !has_input(l, QUERY_LENGTHS))
    lengths = ir_add(g, first, ir_sym(g, I64, ir_dim(g, a->query, 1)));
  return ir_cached_attention(g,
                             (CachedAttention){.query = a->query,
                                               .keys = output_cache(l, d, PAST_KEY, a->key),
                                               .values = output_cache(l, d, PAST_VALUE, a->value),
                                               .first = first,
                                               .lengths = lengths,
                                               .sinks = a->sinks,
                                               .new_keys = appends ? a->key : NULL,
                                               .new_values = appends ? a->value : NULL,
                                               .norms = {d->norms[0], d->norms[1]},
                                               .longest = d->total,
                                               .scale = attending_scale(g, a),
                                               .softcap = fmax(a->softcap, 0),
                                               .window = max64(d->heads.window, 0),
                                               .causal = d->causal});
}

// ---- A cache that slides holds the latest positions from its row 0, and drops several at a time.

// The position in row 0 once an entry has `length` tokens.
static Node *oldest_position(Graph *g, const Decoder *d, Node *length) {
  Node *step = ir_sym(g, I64, sym_plus(g, d->capacity, 1 - d->heads.window));
  Node *surplus = ir_with(g, OP_MAX, ir_sub(g, length, ir_int(g, I64, d->heads.window)), 0);
  return ir_mul(g, ir_div(g, surplus, step), step);
}

// As update_cache. The rows that it gives start at the oldest position of the past.
static Node *slide_cache(Lowering *l, const Decoder *d, int index, CacheFormat format, Node *rows) {
  Graph *g = l->g;
  Node *added = cache_encode(l, format, rows);
  Node *all = ir_concat2(g, swap_heads(g, past_input(l, d, index, added)), added, 1);
  Node *before = oldest_position(g, d, d->first), *after = oldest_position(g, d, d->lengths);
  Node *held = ir_sub(g, d->first, before), *row = ir_iota(g, I64, ir_dim(g, all, 1));
  Node *in_added = ir_add(g, ir_sub(g, row, held), ir_sym(g, I64, d->capacity));
  all = rows_of_entries(g, all, ir_select(g, ir_binary(g, OP_LT, row, held), row, in_added));
  Node *kept = ir_add(g, ir_sub(g, after, before), ir_iota(g, I64, d->capacity));
  kept = rows_below(g, rows_of_entries(g, all, kept), ir_sub(g, d->lengths, after));
  output(l, index - PAST_KEY + 1, swap_heads(g, kept));
  return rows_below(g, cache_decode(l, format, all, ir_dim(g, rows, 3)),
                    ir_sub(g, d->lengths, before));
}

static void attend_to_sliding_cache(Lowering *l, Decoder *d) {
  Graph *g = l->g;
  Attending *a = &d->a;
  a->key = slide_cache(l, d, PAST_KEY, d->heads.keys, a->key);
  a->value = slide_cache(l, d, PAST_VALUE, d->heads.values, a->value);
  Node *oldest = oldest_position(g, d, d->first), *bias = optional_input(l, BIAS);
  attending_window(g, a, ir_sub(g, d->first, oldest), d->heads.window - 1, 0);
  if (!bias) return;
  Shape shape = require_rank(g, bias, 4, "attention_bias")->shape;
  shape.dim[0] = ir_dim(g, oldest, 0);
  bias = ir_slice(g, ir_broadcast(g, bias, shape), 3, sym_int(g, 0), d->total, 1);
  Node *positions = ir_add(g, oldest, ir_iota(g, I64, ir_dim(g, a->key, 1)));
  bias = rows_of_entries(g, ir_move_axis(g, bias, 3, 1), positions);
  attending_add_bias(g, a, ir_move_axis(g, bias, 1, 3));
}

// The scores of keys that a query does not see are zeros.
static Node *shown_scores(Graph *g, const Decoder *d) {
  Node *masked = d->a.out_scores[SCORES_MASKED];
  if (d->shown_scores == 2) return d->a.out_scores[SCORES_WEIGHTS];
  return zero_unless(g, ir_unary(g, OP_NOT, ir_with(g, OP_EQ, masked, -INFINITY)), masked);
}

static void lower_group_query_attention(Lowering *l) {
  Decoder d = decoder_attributes(l);
  claim(l);
  Graph *g = l->g;
  Attending *a = &d.a;
  d.total = read_sym(l, input(l, TOTAL_LENGTH));
  take_heads(l, &d.heads, 3, QUERY_NORM, true, a);
  locate_tokens(l, &d);
  if (d.heads.rotary) rotate(l, &d);
  a->sinks = optional_input(l, SINKS);
  if (!a->sinks && d.smooth) a->sinks = ir_full(g, F32, SHAPE(sym_int(g, d.heads.heads)), 0);
  if (attends_in_place(l, &d)) {
    output(l, 0, merge_heads(g, attend_in_place(l, &d)));
    return;
  }
  (d.slides ? attend_to_sliding_cache : attend_to_whole_cache)(l, &d);
  Node *scores[SCORE_STAGES];
  if (has_output(l, 3)) a->out_scores = scores;
  output(l, 0, merge_heads(g, attend(g, *a)));
  if (has_output(l, 3)) output(l, 3, shown_scores(g, &d));
}

const OnnxOp group_query_attention_ops[] = {
    {MICROSOFT, "GroupQueryAttention", 1, 1, INPUT_COUNT, lower_group_query_attention,
     .flags = TAKES_STORAGE},
    {0},
};
