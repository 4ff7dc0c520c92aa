// Random bits, and fields narrower than a byte.
#include "ir/fused.h"

static Node *word(Graph *g, uint64_t value) { return ir_scalar(g, U64, (Scalar)value); }

static Node *fold_down(Graph *g, Node *x, int shift) {
  return ir_binary(g, OP_XOR, x, ir_with(g, OP_SHR, x, shift));
}

// Output number `position` of the SplitMix64 generator (Steele, Lea and Flood) started at `state`.
static Node *split_mix(Graph *g, Node *state, Node *position) {
  Node *x =
      ir_add(g, state, ir_mul(g, ir_with(g, OP_ADD, position, 1), word(g, 0x9E3779B97F4A7C15U)));
  x = ir_mul(g, fold_down(g, x, 30), word(g, 0xBF58476D1CE4E5B9U));
  x = ir_mul(g, fold_down(g, x, 27), word(g, 0x94D049BB133111EBU));
  return fold_down(g, x, 31);
}

// Each element is a function of its position, so every back end draws the same values. Only the
// generator's state is an effect.
Node *ir_random(Graph *g, Shape shape, const int64_t *seed, bool in_pairs) {
  Node *token = ir_token(g);
  Node *state = ir_node(g, &(Node){OP_RANDOM, U64, SHAPE(sym_int(g, 1)), 1, &token,
                                   .attrs.random = {!!seed, seed ? *seed : 0, g->site_count++}});
  Sym *size = shape_product(g, &shape, 0, shape.rank), *repeats = sym_int(g, 1 + in_pairs);
  Sym *draws = sym_ceil_div(g, size, repeats);
  Node *positions = ir_broadcast(g, ir_iota_along(g, U64, draws, 0, 2), SHAPE(draws, repeats));
  positions = ir_slice(g, ir_flatten(g, positions, 0, 2), 0, sym_int(g, 0), size, 1);
  return ir_reshape(g, split_mix(g, ir_effect(g, state), positions), shape);
}

Node *decompose_random(Graph *g, Node *node) {
  Node *draws = ir_part(g, node->in[0], 0, 0, 1), *entropy = ir_part(g, node->in[0], 0, 1, 1);
  Node *seed = node->attrs.random.seeded ? word(g, node->attrs.random.seed) : entropy;
  return split_mix(g, split_mix(g, seed, word(g, node->attrs.random.site)), draws);
}

static Node *field_shifts(Graph *g, int bits) {
  return ir_with(g, OP_MUL, ir_iota(g, U8, sym_int(g, 8 / bits)), bits);
}

Node *ir_unpack(Graph *g, Node *bytes, int bits, DType dtype, Sym *count) {
  if (bytes->dtype != U8 || guard_less(g, sym_times(g, ir_dim(g, bytes, -1), 8 / bits), count))
    ir_fail(g, "%s %s holds too few %d-bit fields", dtype_name(bytes->dtype),
            shape_text(g, &bytes->shape), bits);
  Shape shape = bytes->shape;
  shape.dim[shape.rank - 1] = count;
  return ir_node(g, &(Node){OP_UNPACK, dtype, shape, 1, &bytes, .attrs.unpack = {bits}});
}

Node *decompose_unpack(Graph *g, Node *node) {
  int bits = (int)node->attrs.unpack.bits, rank = ir_rank(node);
  Node *shifted = ir_binary(g, OP_SHR, ir_unsqueeze(g, node->in[0], -1), field_shifts(g, bits));
  Node *fields = ir_cast(g, ir_with(g, OP_AND, shifted, (1 << bits) - 1), node->dtype);
  if (node->dtype == I8 && bits < 8)
    fields = ir_with(g, OP_SUB, ir_with(g, OP_XOR, fields, 1 << (bits - 1)), 1 << (bits - 1));
  fields = ir_flatten(g, fields, rank - 1, rank + 1);
  return ir_slice(g, fields, -1, sym_int(g, 0), ir_dim(g, node, -1), 1);
}

Node *ir_pack(Graph *g, Node *x, int bits) {
  Sym *per_byte = sym_int(g, 8 / bits), *count = ir_dim(g, x, -1);
  Sym *bytes = sym_ceil_div(g, count, per_byte);
  x = ir_with(g, OP_AND, ir_cast(g, x, U8), (1 << bits) - 1);
  x = ir_pad(g, x, -1, sym_int(g, 0), sym_sub(g, sym_mul(g, bytes, per_byte), count), NULL);
  Shape shape = x->shape;
  shape.dim[shape.rank - 1] = bytes;
  shape_push(g, &shape, per_byte);
  x = ir_binary(g, OP_SHL, ir_reshape(g, x, shape), field_shifts(g, bits));
  return ir_squeeze(g, ir_reduce(g, OP_ADD, x, axis_bit(shape.rank - 1)), axis_bit(shape.rank - 1));
}
