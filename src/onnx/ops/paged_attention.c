// PagedAttention. New rows are scattered into the caches, and each tile of queries then reads the
// blocks of its sequence. Nothing is read on the host, so one plan serves every mix of sequences.
#include <inttypes.h>
#include <math.h>

#include "ir/cached_attention.h"
#include "ir/ragged.h"
#include "onnx/decoding.h"
#include "onnx/registry.h"

enum {
  KEY_CACHE = 3,
  VALUE_CACHE,
  BOUNDS,
  PAST_LENGTHS,
  BLOCK_TABLE,
  COSINES,
  SINES,
  SLOTS,
  SINKS,
  QUERY_NORM,
  KEY_SCALE = QUERY_NORM + 2,
  INPUT_COUNT = KEY_SCALE + 3
};

// Tiles of more than a few queries are as wide as whole blocks of a kernel.
enum { FEW_QUERIES = 16, TILE_UNIT = 64 };

typedef struct {
  Attending a;
  DecoderHeads heads;
  bool causal, latent;
  int64_t value_size, rotary_offset;
  Sym *block;
  Node *table;           // int64 [sequences, blocks], with 0 for those that are not in use
  Node *past, *lengths;  // int64 [sequences]: without and with the new tokens
  Node *slots;           // int64 [tokens]: the row of the caches that each is written to
  Node *is_written;      // [tokens], or NULL for all
} Pages;

static Pages page_attributes(Lowering *l) {
  static const char *const layouts[] = {"SEPARATE", "LATENT", NULL};
  static const char *const types[] = {"", "float16", "bfloat16", "int8", "float8e4m3fn", NULL};
  Pages p = {.a = {.scale = attr_float(l, "scale", 0), .softcap = attr_float(l, "softcap", 0)},
             .heads = decoder_heads(l, KEY_SCALE),
             .causal = attr_int(l, "is_causal", 1),
             .latent = attr_choice(l, "kv_cache_layout", layouts),
             .value_size = attr_int(l, "v_head_size", 0),
             .rotary_offset = attr_int(l, "rotary_offset", 0)};
  if (p.heads.keys.dtype == U8 || p.heads.values.dtype == U8)
    decline(l, "the schema does not say how a uint8 cache encodes its 4-bit values");
  attr_choice(l, "k_cache_dtype", types);
  attr_choice(l, "v_cache_dtype", types);
  if (!has_output(l, 1) || (!p.latent && !has_output(l, 2)))
    decline(l, "it lacks the cache outputs, through which the caches are updated");
  if (p.value_size && !p.latent) decline(l, "v_head_size needs the LATENT layout");
  return p;
}

static void locate_blocks(Lowering *l, Pages *p, const Ragged *r) {
  Graph *g = l->g;
  Node *cache = require_rank(g, input(l, KEY_CACHE), 4, "key_cache");
  Node *table = ir_cast(g, require_rank(g, input(l, BLOCK_TABLE), 2, "block_table"), I64);
  Sym *blocks = ir_dim(g, cache, 0), *width = ir_dim(g, table, 1);
  p->block = ir_dim(g, cache, 1);
  if (shape_is_empty(&cache->shape) || shape_is_empty(&table->shape) ||
      !guard_equal(g, ir_dim(g, table, 0), ir_dim(g, r->counts, 0)))
    ir_fail(g, "block_table %s and key_cache %s do not hold %" PRId64 " sequences",
            shape_text(g, &table->shape), shape_text(g, &cache->shape),
            ir_dim(g, r->counts, 0)->value);
  Sym *room = sym_mul(g, width, p->block);
  p->past = check_count(g, ir_reshape(g, ir_cast(g, input(l, PAST_LENGTHS), I64), r->counts->shape),
                        room, "past_seqlens is negative or beyond the block table");
  p->lengths = check_count(g, ir_add(g, p->past, r->counts), room,
                           "a sequence is longer than its row of the block table");
  Node *firsts = ir_mul(g, ir_iota(g, I64, width), ir_sym(g, I64, p->block));
  Node *is_used = ir_binary(g, OP_LT, firsts, ir_unsqueeze(g, p->lengths, 1));
  p->table = check_count(g, zero_unless(g, is_used, table), sym_plus(g, blocks, -1),
                         "block_table names a block that is not in the cache");
}

static void locate_slots(Lowering *l, Pages *p, const Ragged *r, Node *positions) {
  Graph *g = l->g;
  Node *block = ir_sym(g, I64, p->block);
  if (has_input(l, SLOTS)) {
    Node *given = ir_reshape(g, ir_cast(g, input(l, SLOTS), I64), positions->shape);
    Sym *rows = sym_mul(g, ir_dim(g, input(l, KEY_CACHE), 0), p->block);
    p->is_written = ir_unary(g, OP_NOT, ir_with(g, OP_EQ, given, -1));
    p->slots = check_count(g, zero_unless(g, p->is_written, given), sym_plus(g, rows, -1),
                           "slot_mapping names a row that is not in the cache");
    return;
  }
  Sym *width = ir_dim(g, p->table, 1);
  Node *entry = ir_add(g, ir_mul(g, r->sequence, ir_sym(g, I64, width)),
                       clamp_index(g, ir_div(g, positions, block), width));
  p->slots = ir_add(g, ir_mul(g, ir_gather(g, ir_flatten(g, p->table, 0, 2), entry, 0), block),
                    ir_binary(g, OP_REM, positions, block));
}

static Node *rotate(Lowering *l, const Pages *p, Node *x, Node *positions) {
  Graph *g = l->g;
  Sym *size = ir_dim(g, x, 2), *offset = sym_int(g, p->rotary_offset);
  if (p->rotary_offset < 0 || guard_less(g, size, offset))
    ir_fail(g, "rotary_offset is %" PRId64, p->rotary_offset);
  Node *rest = ir_unsqueeze(g, ir_slice(g, x, 2, offset, sym_sub(g, size, offset), 1), 0);
  rest = rotate_heads(g, rest, rotary_rows(g, input(l, COSINES), positions),
                      rotary_rows(g, input(l, SINES), positions), p->heads.interleaved);
  return ir_concat2(g, ir_part(g, x, 2, 0, p->rotary_offset), ir_flatten(g, rest, 0, 2), 2);
}

// Appends `rows` to the cache at input `index`, and gives it by blocks.
static Node *append(Lowering *l, const Pages *p, int index, CacheFormat format, Node *rows) {
  Graph *g = l->g;
  Node *cache = require_rank(g, input(l, index), 4, "a cache"), *slots = p->slots;
  Shape shape = input(l, KEY_CACHE)->shape;
  shape.dim[2] = ir_dim(g, rows, 1), shape.dim[3] = ir_dim(g, rows, 2);
  require_shape(g, cache, shape, "a cache");
  Node *flat = ir_flatten(g, cache, 0, 2);
  rows = cache_encode(l, format, rows);
  if (p->is_written) {
    // A token that is skipped repeats the first write, or if there is none, rewrites a row as it
    // is.
    Node *first = ir_argmax(g, ir_cast(g, p->is_written, I32), 0, false);
    Node *source = ir_select(g, p->is_written, ir_iota(g, I64, ir_dim(g, rows, 0)), first);
    Node *writes = ir_reshape(g, ir_gather(g, p->is_written, first, 0), SCALAR_SHAPE);
    slots = ir_gather(g, slots, source, 0);
    rows = ir_select(g, writes, ir_gather(g, rows, source, 0), ir_part(g, flat, 0, 0, 1));
  }
  cache = ir_reshape(g, ir_scatter(g, SCATTER_REPLACE, flat, slots, rows), shape);
  output(l, index - KEY_CACHE + 1, cache);
  return cache;
}

// The blocks of a quantized cache that `table` names, decoded as [tiles, heads, keys, size].
static Node *decode_blocks(Lowering *l, Node *cache, CacheFormat format, Node *table) {
  Graph *g = l->g;
  Node *rows = ir_flatten(g, ir_gather(g, cache, table, 0), 1, 3);
  return swap_heads(g, cache_decode(l, format, rows, ir_dim(g, rows, 3)));
}

// Appends the keys and values, and gives [tokens, heads, value size].
static Node *attend_to_blocks(Lowering *l, const Pages *p, const Ragged *r, Sym *value_size) {
  Graph *g = l->g;
  const Attending *a = &p->a;
  Sym *width = sym_ceil_div(g, ir_dim(g, a->query, 0), ir_dim(g, r->counts, 0));
  if (!guard_less(g, sym_int(g, 1), width)) width = sym_int(g, 1);
  if (guard_less(g, sym_int(g, FEW_QUERIES), width))
    width = sym_times(g, sym_ceil_div(g, width, sym_int(g, TILE_UNIT)), TILE_UNIT);
  Tiles tiles = ragged_tiles_of(g, r, width);
  Node *first = ir_add(g, ir_gather(g, p->past, tiles.sequence, 0),
                       ir_flatten(g, ir_part(g, tiles.offset, 1, 0, 1), 0, 2));
  Node *lengths = ir_gather(g, p->lengths, tiles.sequence, 0);
  Node *is_used = ir_binary(g, OP_LT, first, lengths);
  CachedAttention c = {
      .query = ir_gather(g, a->query, tiles.token, 0),
      .keys = append(l, p, KEY_CACHE, p->heads.keys, a->key),
      .values = p->latent ? NULL : append(l, p, VALUE_CACHE, p->heads.values, a->value),
      .first = zero_unless(g, is_used, first),
      .lengths = zero_unless(g, is_used, lengths),
      .table = ir_gather(g, p->table, tiles.sequence, 0),
      .sinks = optional_input(l, SINKS),
      .longest = sym_mul(g, ir_dim(g, p->table, 1), p->block),
      .scale = attending_scale(g, a),
      .softcap = fmax(a->softcap, 0),
      .window = max64(p->heads.window, 0),
      .causal = p->causal};
  if (p->heads.keys.scale_input || p->heads.values.scale_input) {
    c.keys = decode_blocks(l, c.keys, p->heads.keys, c.table);
    if (c.values) c.values = decode_blocks(l, c.values, p->heads.values, c.table);
    c.table = NULL;
  }
  if (p->latent) c.values = ir_slice(g, c.keys, 3, sym_int(g, 0), value_size, 1);
  Node *result = ir_flatten(g, ir_cached_attention(g, c), 0, 2);
  return sym_is(width, 1) ? result : ir_gather(g, result, tiles.place, 0);
}

static void lower_paged_attention(Lowering *l) {
  Pages p = page_attributes(l);
  claim(l);
  Graph *g = l->g;
  Attending *a = &p.a;
  take_heads(l, &p.heads, 2, QUERY_NORM, !p.latent, a);
  Sym *tokens = ir_dim(g, a->query, 0), *size = ir_dim(g, a->query, 2);
  Sym *value_size = p.value_size ? sym_int(g, p.value_size) : size;
  if (guard_less(g, size, value_size) || p.value_size < 0 ||
      (!a->scale && guard_less(g, value_size, size)))
    ir_fail(g, "v_head_size is %" PRId64 ", which exceeds the head or needs a scale", p.value_size);
  if (guard_is(g, tokens, 0)) {
    output(l, 0, merge_heads(g, ir_slice(g, a->query, 2, sym_int(g, 0), value_size, 1)));
    for (int i = 0; i <= !p.latent; i++) output(l, 1 + i, input(l, KEY_CACHE + i));
    return;
  }
  // With the sizes tied first, the first layer's bookkeeping is the same as that of the others.
  guard_equal(g, sym_plus(g, ir_size(g, input(l, BOUNDS)), -1), ir_size(g, input(l, PAST_LENGTHS)));
  Ragged r = ragged_of_bounds(g, input(l, BOUNDS), tokens);
  locate_blocks(l, &p, &r);
  Node *positions = ir_add(g, ir_gather(g, p.past, r.sequence, 0), r.offset);
  locate_slots(l, &p, &r, positions);
  if (p.heads.rotary)
    a->query = rotate(l, &p, a->query, positions), a->key = rotate(l, &p, a->key, positions);
  output(l, 0, merge_heads(g, attend_to_blocks(l, &p, &r, value_size)));
}

const OnnxOp paged_attention_ops[] = {
    {MICROSOFT, "PagedAttention", 1, 1, INPUT_COUNT, lower_paged_attention, .flags = TAKES_STORAGE},
    {0},
};
