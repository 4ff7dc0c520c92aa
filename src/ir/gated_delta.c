// The decomposition takes tokens in chunks. Within one, the updates solve a unit lower-triangular
// system, so that only a few matrix products depend on the state. Decay enters as exp of the sum of
// the gates between two tokens, never by a difference or a division, so gates of 0 and 1 are exact.
#include "ir/gated_delta.h"

// A decay for each key channel needs chunk x chunk x key size elements at a time.
enum { CHUNK = 32, CHUNK_WITH_CHANNEL_DECAY = 16 };

static void require_shape(Graph *g, const Node *x, Shape shape, const char *name) {
  if (!shape_guard_equal(g, &x->shape, &shape))
    ir_fail(g, "%s has shape %s in place of %s", name, shape_text(g, &x->shape),
            shape_text(g, &shape));
}

static void require_heads(Graph *g, const Node *x, Sym *heads) {
  if (guard_is(g, ir_dim(g, x, 2), 0) || !guard_is(g, sym_mod(g, heads, ir_dim(g, x, 2)), 0))
    ir_fail(g, "the heads of shape %s do not divide %lld", shape_text(g, &x->shape),
            (long long)heads->value);
}

void ir_gated_delta(Graph *g, GatedDelta d, Node *out_results[DELTA_RESULTS]) {
  Sym *const *dim = d.value->shape.dim;
  Sym *size = ir_dim(g, d.query, 3), *heads = sym_max(g, dim[2], ir_dim(g, d.query, 2));
  require_heads(g, d.query, heads);
  require_heads(g, d.value, heads);
  require_heads(g, d.key, dim[2]);
  require_shape(g, d.query, SHAPE(dim[0], dim[1], ir_dim(g, d.query, 2), size), "the query");
  require_shape(g, d.key, SHAPE(dim[0], dim[1], ir_dim(g, d.key, 2), size), "the key");
  Shape gates = SHAPE(dim[0], dim[1], dim[2], sym_int(g, 1));
  Shape shapes[] = {SHAPE(dim[0], dim[1], heads, dim[3]), SHAPE(dim[0], dim[2], size, dim[3]),
                    d.value->shape};
  d.state = d.state ? ir_cast(g, d.state, F32) : ir_full(g, F32, shapes[DELTA_STATE], 0);
  require_shape(g, d.state, shapes[DELTA_STATE], "the state, with key size before value size,");
  if (d.beta) d.beta = ir_broadcast(g, ir_cast(g, d.beta, F32), gates);
  if (d.decay && !guard_is(g, ir_dim(g, d.decay, 3), 1)) gates.dim[3] = size;
  d.decay = ir_broadcast(g, d.decay ? ir_cast(g, d.decay, F32) : ir_float(g, F32, 0), gates);
  if (shape_is_empty(&d.value->shape) || shape_is_empty(&d.key->shape)) {
    for (int i = 0; i < DELTA_RESULTS; i++)
      out_results[i] = i == DELTA_STATE ? d.state : ir_full(g, F32, shapes[i], 0);
    return;
  }
  Node *node = ir_node(g, &(Node){OP_GATED_DELTA, DTYPE_NONE, SCALAR_SHAPE, d.beta ? 6 : 5,
                                  (Node *[]){d.query, d.key, d.value, d.state, d.decay, d.beta},
                                  .attrs.gated_delta = {d.scale}});
  for (int i = 0; i < DELTA_RESULTS; i++) out_results[i] = ir_pick(g, node, i, F32, shapes[i]);
}

// Below, tensors are [chunks, batch, heads, queries of a head or 1, tokens, size], or one chunk.
static Node *in_chunks(Graph *g, Node *x, Sym *heads, Sym *chunk) {
  Sym *const *dim = x->shape.dim;
  Sym *chunks = sym_ceil_div(g, dim[1], chunk), *all = sym_max(g, heads, dim[2]);
  x = ir_pad(g, ir_cast(g, x, F32), 1, sym_int(g, 0), sym_sub(g, sym_mul(g, chunks, chunk), dim[1]),
             NULL);
  x = ir_broadcast(g, ir_unsqueeze(g, x, 3),
                   SHAPE(dim[0], ir_dim(g, x, 1), dim[2], sym_div(g, all, dim[2]), dim[3]));
  x = ir_reshape(g, x, SHAPE(dim[0], chunks, chunk, heads, sym_div(g, all, heads), dim[3]));
  return ir_transpose(g, x, (int64_t[]){1, 0, 3, 4, 2, 5});
}

static Node *in_tokens(Graph *g, Node *x, Sym *length) {
  x = ir_flatten(g, ir_transpose(g, x, (int64_t[]){1, 0, 4, 2, 3, 5}), 3, 5);
  return ir_slice(g, ir_flatten(g, x, 1, 3), 1, sym_int(g, 0), length, 1);
}

static Node *transposed(Graph *g, Node *x) { return ir_move_axis(g, x, -1, -2); }

static Node *or_zero(Graph *g, Node *condition, Node *x) {
  return ir_select(g, condition, x, ir_float(g, F32, 0));
}

// The inverse of I + `lower`, by substitution in blocks that double. Repeated squaring takes as
// many products, but loses all precision when keys are alike.
static Node *invert(Graph *g, Node *lower) {
  Sym *chunk = ir_dim(g, lower, -1);
  Node *row = ir_iota_along(g, I32, chunk, 0, 2), *column = ir_iota(g, I32, chunk);
  Node *inverse = ir_cast(g, ir_binary(g, OP_EQ, row, column), F32);
  for (int level = 0; 1 << level < chunk->value; level++) {
    Node *apart = ir_with(g, OP_SHR, ir_binary(g, OP_XOR, row, column), level);
    Node *corner = or_zero(g, ir_with(g, OP_EQ, apart, 1), lower);
    if (level) corner = ir_matmul(g, ir_matmul(g, inverse, corner), inverse);
    inverse = ir_sub(g, inverse, corner);
  }
  return inverse;
}

// [i, j]: x_i . key_j under the decay `between` them, which is [.., i, j, key size or 1].
static Node *pair_products(Graph *g, Node *x, Node *key, Node *between) {
  uint32_t channels = axis_bit(ir_rank(x));
  if (sym_is(ir_dim(g, between, -1), 1))
    return ir_mul(g, ir_matmul(g, x, transposed(g, key)), ir_squeeze(g, between, channels));
  Node *terms = ir_mul(g, ir_unsqueeze(g, x, -2), ir_mul(g, ir_unsqueeze(g, key, -3), between));
  return ir_squeeze(g, ir_reduce(g, OP_ADD, terms, channels), channels);
}

// What a chunk needs that does not depend on the state.
enum { QUERIES, KEYS, VALUES, SOLVER, MIXER, WRITTEN_KEYS, CHUNK_GATE, TERMS };

static void find_terms(Graph *g, const GatedDelta *d, Node **terms) {
  Sym *chunk = ir_dim(g, d->key, -2);
  int64_t last = chunk->value - 1;
  Node *row = ir_iota_along(g, I32, chunk, 0, 3), *column = ir_iota_along(g, I32, chunk, 1, 3);
  Node *is_later = ir_binary(g, OP_LT, column, row);
  Node *sums = or_zero(g, is_later, ir_unsqueeze(g, d->decay, -2));
  Node *between = or_zero(g, ir_binary(g, OP_LE, column, row),
                          ir_unary(g, OP_EXP, ir_cumulate(g, OP_ADD, sums, -3, false, false)));
  Node *so_far = ir_unary(g, OP_EXP, ir_cumulate(g, OP_ADD, d->decay, -2, false, false));
  Node *to_end = ir_reshape(g, ir_part(g, between, -3, last, 1), d->decay->shape);
  terms[QUERIES] = ir_mul(g, d->query, so_far);
  terms[VALUES] = d->value;
  terms[MIXER] = pair_products(g, d->query, d->key, between);
  terms[WRITTEN_KEYS] = ir_mul(g, d->key, to_end);
  terms[CHUNK_GATE] = ir_part(g, so_far, -2, last, 1);
  if (!d->beta) return;
  Node *overlaps = ir_mul(g, d->beta, pair_products(g, d->key, d->key, between));
  Node *lower = or_zero(g, ir_flatten(g, is_later, 1, 3), overlaps);
  terms[KEYS] = ir_mul(g, d->key, so_far);
  terms[SOLVER] = ir_mul(g, invert(g, lower), transposed(g, d->beta));
}

typedef struct {
  GatedDelta operands;
  Node *terms[TERMS];  // of all chunks, or NULLs
} Chunks;

static void take_chunk(Graph *g, void *context, Node *index, Node **values) {
  const Chunks *chunks = context;
  Node *terms[TERMS] = {0}, *state = values[0];
  for (int i = 0; i < TERMS; i++)
    if (chunks->terms[i]) terms[i] = ir_gather(g, chunks->terms[i], index, 0);
  if (!terms[VALUES]) {
    GatedDelta d = chunks->operands;
    Node **parts[] = {&d.query, &d.key, &d.value, &d.decay, &d.beta};
    for (int i = 0; i < COUNT_OF(parts); i++)
      if (*parts[i]) *parts[i] = ir_gather(g, *parts[i], index, 0);
    find_terms(g, &d, terms);
  }
  Node *updates = terms[VALUES];
  if (terms[SOLVER])
    updates = ir_matmul(g, terms[SOLVER], ir_sub(g, updates, ir_matmul(g, terms[KEYS], state)));
  values[0] = ir_add(g, ir_mul(g, state, transposed(g, terms[CHUNK_GATE])),
                     ir_matmul(g, transposed(g, terms[WRITTEN_KEYS]), updates));
  values[1] = ir_add(g, ir_matmul(g, terms[QUERIES], state), ir_matmul(g, terms[MIXER], updates));
  values[2] = updates;
}

static void take_token(Graph *g, const GatedDelta *d, Node **values) {
  Node *state = ir_mul(g, values[0], ir_unary(g, OP_EXP, transposed(g, d->decay)));
  Node *key = transposed(g, d->key), *update = d->value;
  if (d->beta) {
    Node *recalled = ir_reduce(g, OP_ADD, ir_mul(g, key, state), axis_bit(4));
    update = ir_mul(g, d->beta, ir_sub(g, update, recalled));
  }
  values[0] = ir_add(g, state, ir_mul(g, key, update));
  values[1] = ir_reduce(g, OP_ADD, ir_mul(g, transposed(g, d->query), values[0]), axis_bit(4));
  values[2] = update;
}

static Node **decompose_all(Graph *g, const Node *node) {
  Node *const *in = node->in;
  Sym *length = ir_dim(g, in[2], 1), *heads = ir_dim(g, in[2], 2);
  bool is_step = guard_is(g, length, 1), by_channel = !sym_is(ir_dim(g, in[4], 3), 1);
  Sym *chunk = sym_int(g, is_step ? 1 : by_channel ? CHUNK_WITH_CHANNEL_DECAY : CHUNK);
  Chunks chunks = {{.query = in_chunks(g, in[0], heads, chunk),
                    .key = in_chunks(g, in[1], heads, chunk),
                    .value = in_chunks(g, in[2], heads, chunk),
                    .decay = in_chunks(g, in[4], heads, chunk),
                    .beta = node->count > 5 ? in_chunks(g, in[5], heads, chunk) : NULL}};
  Node *values[3] = {ir_unsqueeze(g, in[3], 2)}, **results = NEW(g->arena, Node *, DELTA_RESULTS);
  if (is_step) {
    take_token(g, &chunks.operands, values);
  } else {
    if (!by_channel) find_terms(g, &chunks.operands, chunks.terms);
    ir_loop(g, sym_ceil_div(g, length, chunk), values, 1, 2, take_chunk, &chunks);
  }
  results[DELTA_OUTPUT] =
      ir_with(g, OP_MUL, in_tokens(g, values[1], length), node->attrs.gated_delta.scale);
  results[DELTA_STATE] = ir_reshape(g, values[0], in[3]->shape);
  results[DELTA_UPDATES] = in_tokens(g, values[2], length);
  return results;
}

// Loops are not interned, so the picks of a node share its decomposition through the pool, under a
// key that is shorter than any node's.
Node *decompose_gated_delta(Graph *g, Node *pick) {
  const Node *node = pick->in[0];
  Node **results = map_get(&g->nodes, &node->id, sizeof node->id);
  if (!results) {
    results = decompose_all(g, node);
    *map_slot(g->arena, &g->nodes, &node->id, sizeof node->id) = (void *)results;
  }
  return ir_reshape(g, results[pick->attrs.pick.result], pick->shape);
}
