// The decomposition takes tokens in chunks. Within one, the updates solve a unit lower-triangular
// system, so that only a few matrix products depend on the state. Decay enters as exp of the sum of
// the gates between two tokens, never by a difference or a division, so gates of 0 and 1 are exact.
#include "ir/gated_delta.h"

// A decay for each key channel needs chunk x chunk x key size elements at a time.
enum { CHUNK = 32, CHUNK_WITH_CHANNEL_DECAY = 16 };

static void require_heads(Graph *g, const Node *x, Sym *heads) {
  if (guard_is(g, ir_dim(g, x, 2), 0) || !guard_is(g, sym_mod(g, heads, ir_dim(g, x, 2)), 0))
    ir_fail(g, "the heads of shape %s do not divide %lld", shape_text(g, &x->shape),
            (long long)heads->value);
}

Shape gated_delta_shape(Graph *g, const GatedDelta *d, DeltaResult result) {
  Sym *const *dim = d->value->shape.dim;
  Sym *size = ir_dim(g, d->query, 3);
  Sym *sequences = d->bounds ? sym_plus(g, ir_dim(g, d->bounds, 0), -1) : dim[0];
  if (result == DELTA_OUTPUT)
    return SHAPE(dim[0], dim[1], sym_max(g, dim[2], ir_dim(g, d->query, 2)), dim[3]);
  if (result == DELTA_UPDATES) return SHAPE(sequences, sym_int(g, d->captured), dim[2], dim[3]);
  return d->value_major ? SHAPE(sequences, dim[2], dim[3], size)
                        : SHAPE(sequences, dim[2], size, dim[3]);
}

static void settle_operands(Graph *g, GatedDelta *d) {
  Sym *const *dim = d->value->shape.dim;
  Sym *size = ir_dim(g, d->query, 3), *heads = sym_max(g, dim[2], ir_dim(g, d->query, 2));
  require_heads(g, d->query, heads);
  require_heads(g, d->value, heads);
  require_heads(g, d->key, dim[2]);
  require_shape(g, d->query, SHAPE(dim[0], dim[1], ir_dim(g, d->query, 2), size), "the query");
  require_shape(g, d->key, SHAPE(dim[0], dim[1], ir_dim(g, d->key, 2), size), "the key");
  Shape gates = SHAPE(dim[0], dim[1], dim[2], sym_int(g, 1));
  Shape state = gated_delta_shape(g, d, DELTA_STATE);
  d->state = d->state ? ir_cast(g, d->state, F32) : ir_full(g, F32, state, 0);
  require_shape(g, d->state, state, "the state");
  if (d->beta) d->beta = ir_broadcast(g, ir_cast(g, d->beta, F32), gates);
  if (d->decay && !guard_is(g, ir_dim(g, d->decay, 3), 1)) gates.dim[3] = size;
  d->decay = ir_broadcast(g, d->decay ? ir_cast(g, d->decay, F32) : ir_float(g, F32, 0), gates);
}

void ir_gated_delta(Graph *g, GatedDelta d, Node *out_results[DELTA_RESULTS]) {
  settle_operands(g, &d);
  Node *operands[7] = {d.query, d.key, d.value, d.state, d.decay}, *node = NULL;
  int count = 5;
  if (d.beta) operands[count++] = d.beta;
  if (d.bounds) operands[count++] = d.bounds;
  if (!shape_is_empty(&d.value->shape) && !shape_is_empty(&d.key->shape))
    node = ir_node(g, &(Node){OP_GATED_DELTA, DTYPE_NONE, SCALAR_SHAPE, count, operands,
                              .attrs.gated_delta = {d.scale, d.beta != NULL, d.normalizes,
                                                    d.value_major, d.captured, d.epsilon}});
  for (int i = 0; i < DELTA_RESULTS; i++) {
    Shape shape = gated_delta_shape(g, &d, (DeltaResult)i);
    DType dtype = i == DELTA_OUTPUT ? d.value->dtype : F32;
    out_results[i] = node && !shape_is_empty(&shape) ? ir_pick(g, node, i, dtype, shape)
                     : i == DELTA_STATE              ? d.state
                                                     : ir_full(g, dtype, shape, 0);
  }
}

GatedDelta gated_delta_of_node(const Node *node) {
  Node *const *in = node->in;
  bool has_beta = node->attrs.gated_delta.has_beta;
  return (GatedDelta){in[0],
                      in[1],
                      in[2],
                      in[DELTA_STATE_OPERAND],
                      in[4],
                      has_beta ? in[5] : NULL,
                      node->count > 5 + has_beta ? in[node->count - 1] : NULL,
                      node->attrs.gated_delta.scale,
                      node->attrs.gated_delta.normalizes,
                      node->attrs.gated_delta.value_major,
                      node->attrs.gated_delta.captured,
                      node->attrs.gated_delta.epsilon};
}

Node *ir_unit_length(Graph *g, Node *x, double epsilon) {
  x = ir_cast(g, x, F32);
  Node *squares = ir_reduce(g, OP_ADD, ir_mul(g, x, x), axis_bit(ir_rank(x) - 1));
  return ir_div(g, x, ir_unary(g, OP_SQRT, ir_with(g, OP_ADD, squares, epsilon)));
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
  Node *owners;        // with bounds, the sequence of each chunk: [chunks, 1]
} Chunks;

static void take_chunk(Graph *g, void *context, Node *index, Node **values) {
  const Chunks *chunks = context;
  Node *owner = chunks->owners ? ir_gather(g, chunks->owners, index, 0) : NULL;
  Node *terms[TERMS] = {0}, *state = owner ? ir_gather(g, values[0], owner, 0) : values[0];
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
  Node *next = ir_add(g, ir_mul(g, state, transposed(g, terms[CHUNK_GATE])),
                      ir_matmul(g, transposed(g, terms[WRITTEN_KEYS]), updates));
  values[0] = owner ? ir_scatter(g, SCATTER_REPLACE, values[0], owner, next) : next;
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

// Sequences with bounds are laid out one after another, each from the start of a chunk.
typedef struct {
  Node *starts, *counts, *firsts;  // [sequences, 1]; `firsts` are the starts after padding
  Node *owners;
} Padding;

// For each of `count` items, as [count, 1], the last of the rising `starts` that is not past it.
static Node *find_owners(Graph *g, Node *starts, Sym *count, Sym *stride) {
  Node *places = ir_mul(g, ir_iota_along(g, I32, count, 0, 2), ir_sym(g, I32, stride));
  Node *passed = ir_cast(g, ir_binary(g, OP_LE, ir_flatten(g, starts, 0, 2), places), I32);
  return ir_cast(g, ir_with(g, OP_SUB, ir_reduce(g, OP_ADD, passed, axis_bit(1)), 1), I64);
}

static Node *of_owners(Graph *g, Node *x, Node *owners) {
  return ir_gather(g, ir_flatten(g, x, 0, 2), owners, 0);
}

// The tokens of x [1, length, ..] at `rows` where `is_real`, and zeros elsewhere.
static Node *take_tokens(Graph *g, Node *x, Node *rows, Node *is_real) {
  rows = ir_cast(g, ir_select(g, is_real, rows, ir_sym(g, I32, ir_dim(g, x, 1))), I64);
  x = ir_pad(g, ir_flatten(g, x, 0, 2), 0, sym_int(g, 0), sym_int(g, 1), NULL);
  return ir_gather(g, x, rows, 0);
}

static Padding pad_sequences(Graph *g, GatedDelta *d, Sym *chunk) {
  Sym *sequences = ir_dim(g, d->state, 0);
  Sym *chunks = sym_add(g, sym_div(g, ir_dim(g, d->value, 1), chunk), sequences);
  Node *bounds = ir_unsqueeze(g, d->bounds, 1), *width = ir_sym(g, I32, chunk);
  Padding p = {ir_slice(g, bounds, 0, sym_int(g, 0), sequences, 1)};
  p.counts = ir_sub(g, ir_slice(g, bounds, 0, sym_int(g, 1), sequences, 1), p.starts);
  Node *before = ir_add(g, ir_div(g, p.starts, width), ir_iota_along(g, I32, sequences, 0, 2));
  p.firsts = ir_mul(g, before, width);
  p.owners = find_owners(g, p.firsts, chunks, chunk);
  Node *offsets = ir_reshape(g, ir_iota(g, I32, sym_mul(g, chunks, chunk)), SHAPE(chunks, chunk));
  offsets = ir_sub(g, offsets, of_owners(g, p.firsts, p.owners));
  Node *rows = ir_add(g, offsets, of_owners(g, p.starts, p.owners));
  Node *is_real = ir_binary(g, OP_LT, offsets, of_owners(g, p.counts, p.owners));
  Node **parts[] = {&d->query, &d->key, &d->value, &d->decay, &d->beta};
  for (int i = 0; i < COUNT_OF(parts); i++)
    if (*parts[i])
      *parts[i] = ir_unsqueeze(g, ir_flatten(g, take_tokens(g, *parts[i], rows, is_real), 0, 2), 0);
  return p;
}

static void remove_padding(Graph *g, const Padding *p, Sym *length, Sym *captured, Node **results) {
  Node *slots = ir_iota(g, I32, captured);
  results[DELTA_UPDATES] = take_tokens(g, results[DELTA_UPDATES], ir_add(g, p->firsts, slots),
                                       ir_binary(g, OP_LT, slots, p->counts));
  Node *shifts = of_owners(g, ir_sub(g, p->firsts, p->starts),
                           find_owners(g, p->starts, length, sym_int(g, 1)));
  Node *rows = ir_add(g, ir_flatten(g, shifts, 0, 2), ir_iota(g, I32, length));
  results[DELTA_OUTPUT] = ir_gather(g, results[DELTA_OUTPUT], ir_cast(g, rows, I64), 1);
}

static Node **decompose_all(Graph *g, GatedDelta d) {
  Sym *length = ir_dim(g, d.value, 1), *heads = ir_dim(g, d.value, 2);
  Sym *captured = sym_int(g, d.captured), *zero = sym_int(g, 0);
  bool is_step = !d.bounds && guard_is(g, length, 1),
       by_channel = !sym_is(ir_dim(g, d.decay, 3), 1);
  Sym *chunk = sym_int(g, is_step ? 1 : by_channel ? CHUNK_WITH_CHANNEL_DECAY : CHUNK);
  if (d.normalizes)
    d.query = ir_unit_length(g, d.query, d.epsilon), d.key = ir_unit_length(g, d.key, d.epsilon);
  Padding padding = d.bounds ? pad_sequences(g, &d, chunk) : (Padding){0};
  Sym *padded = ir_dim(g, d.value, 1);
  Chunks chunks = {{.query = in_chunks(g, d.query, heads, chunk),
                    .key = in_chunks(g, d.key, heads, chunk),
                    .value = in_chunks(g, d.value, heads, chunk),
                    .decay = in_chunks(g, d.decay, heads, chunk),
                    .beta = d.beta ? in_chunks(g, d.beta, heads, chunk) : NULL},
                   .owners = padding.owners};
  Node *values[3] = {ir_unsqueeze(g, d.value_major ? transposed(g, d.state) : d.state, 2)};
  if (is_step) {
    take_token(g, &chunks.operands, values);
  } else {
    if (!by_channel) find_terms(g, &chunks.operands, chunks.terms);
    ir_loop(g, sym_ceil_div(g, padded, chunk), values, 1, 2, take_chunk, &chunks);
  }
  Node **results = NEW(g->arena, Node *, DELTA_RESULTS);
  results[DELTA_OUTPUT] = ir_with(g, OP_MUL, in_tokens(g, values[1], padded), d.scale);
  results[DELTA_STATE] = d.value_major ? transposed(g, values[0]) : values[0];
  results[DELTA_UPDATES] = in_tokens(g, values[2], padded);
  if (d.bounds) {
    remove_padding(g, &padding, length, captured, results);
  } else if (d.captured) {
    Sym *taken = sym_min(g, length, captured);
    results[DELTA_UPDATES] = ir_pad(g, ir_slice(g, results[DELTA_UPDATES], 1, zero, taken, 1), 1,
                                    zero, sym_sub(g, captured, taken), NULL);
  }
  return results;
}

// Loops are not interned, so the picks of a node share its decomposition through the pool, under a
// key that is shorter than any node's.
Node *decompose_gated_delta(Graph *g, Node *pick) {
  const Node *node = pick->in[0];
  Node **results = map_get(&g->nodes, &node->id, sizeof node->id);
  if (!results) {
    results = decompose_all(g, gated_delta_of_node(node));
    *map_slot(g->arena, &g->nodes, &node->id, sizeof node->id) = (void *)results;
  }
  return ir_cast(g, ir_reshape(g, results[pick->attrs.pick.result], pick->shape), pick->dtype);
}
