#include "onnx/indexing.h"

#include <inttypes.h>

Node *positions_along(Graph *g, const Shape *shape, Node *indices, int axis) {
  bool fits = ir_rank(indices) == shape->rank;
  for (int i = 0; fits && i < shape->rank; i++)
    fits = i == axis || !guard_less(g, shape->dim[i], indices->shape.dim[i]);
  if (!fits)
    ir_fail(g, "indices of shape %s do not fit data of shape %s", shape_text(g, &indices->shape),
            shape_text(g, shape));
  Node *others = ir_int(g, I64, 0), *along = NULL;
  for (int i = 0; i < shape->rank; i++) {
    Node *stride = ir_sym(g, I64, shape_product(g, shape, i + 1, shape->rank));
    if (i == axis) {
      along = ir_mul(g, indices, stride);
    } else if (!sym_is(indices->shape.dim[i], 1)) {
      Node *place = ir_iota_along(g, I64, indices->shape.dim[i], i, shape->rank);
      others = ir_add(g, others, ir_mul(g, place, stride));
    }
  }
  return ir_add(g, along, others);
}

Node *take_along(Graph *g, Node *x, Node *indices, int axis) {
  Node *positions = positions_along(g, &x->shape, indices, axis);
  return ir_gather(g, ir_flatten(g, x, 0, ir_rank(x)), positions, 0);
}

Node *true_positions(Lowering *l, Node *mask) {
  Graph *g = l->g;
  mask = ir_flatten(g, mask, 0, ir_rank(mask));
  Sym *size = ir_size(g, mask);
  if (sym_is(size, 0)) return ir_iota(g, I64, size);
  Node *running = keep(l, ir_cumulate(g, OP_ADD, ir_cast(g, mask, I32), 0, false, false));
  Sym *count = read_sym(l, ir_slice(g, running, 0, sym_plus(g, size, -1), sym_int(g, 1), 1));
  // Each true element goes to its place. The others go to spare ones at the end, which are many, as
  // a GPU's writes to one place wait for each other.
  enum { SPARE_PLACES = 8192 };
  Node *spare = ir_binary(g, OP_AND, ir_iota(g, I64, size), ir_int(g, I64, SPARE_PLACES - 1));
  Node *places = ir_select(g, mask, ir_cast(g, ir_with(g, OP_SUB, running, 1), I64),
                           ir_add(g, spare, ir_sym(g, I64, count)));
  Sym *spares = sym_min(g, size, sym_int(g, SPARE_PLACES));
  Node *room = ir_full(g, I32, SHAPE(sym_add(g, count, spares)), 0);
  Node *positions = ir_scatter(g, SCATTER_REPLACE, room, places, ir_iota(g, I32, size));
  return ir_cast(g, ir_slice(g, positions, 0, sym_int(g, 0), count, 1), I64);
}

Node *checked_lengths(Graph *g, Node *lengths, Sym *batch, Sym *steps) {
  return check_count(g, require_shape(g, lengths, SHAPE(batch), "the list of lengths"), steps,
                     "a sequence length is out of range");
}

Node *element_of(Graph *g, Node *x, int64_t axis, Sym *index) {
  Node *slice = ir_slice(g, x, axis, index, sym_int(g, 1), 1);
  return ir_squeeze(g, slice, axis_bit(ir_axis(g, axis, ir_rank(x))));
}

Node *scalar_input(Lowering *l, int index) {
  Node *x = input(l, index);
  if (shape_count_now(&x->shape) != 1)
    ir_fail(l->g, "input %d has shape %s in place of one element", index,
            shape_text(l->g, &x->shape));
  return ir_reshape(l->g, x, SCALAR_SHAPE);
}

Syms sizes_operand(Lowering *l, Ints attribute, int input_index) {
  if (has_input(l, input_index)) return read_syms(l, input(l, input_index));
  Syms sizes = {attribute.count, NEW(l->g->arena, Sym *, attribute.count)};
  for (int i = 0; i < sizes.count; i++) sizes.items[i] = sym_int(l->g, attribute.items[i]);
  return sizes;
}

// Kernels have constant offsets in their source, so each part would be compiled by itself.
static Sym *part_offset(Graph *g, Sym *offset, int parts) {
  enum { MOST_CONSTANT_OFFSETS = 16 };
  if (parts <= MOST_CONSTANT_OFFSETS || !sym_is_constant(offset)) return offset;
  return sym_opaque(g, offset);
}

Node **split_parts(Graph *g, Node *x, int64_t axis, Syms sizes) {
  Node **parts = NEW(g->arena, Node *, sizes.count);
  Sym *start = sym_int(g, 0), *whole = ir_dim(g, x, axis);
  for (int i = 0; i < sizes.count; i++) {
    if (guard_negative(g, sizes.items[i]) || guard_less(g, whole, sizes.items[i]))
      ir_fail(g, "a part of size %" PRId64 " does not fit an axis of %" PRId64,
              sizes.items[i]->value, whole->value);
    parts[i] = ir_slice(g, x, axis, part_offset(g, start, sizes.count), sizes.items[i], 1);
    start = sym_add(g, start, sizes.items[i]);
  }
  if (!guard_equal(g, start, whole))
    ir_fail(g, "the parts add up to %" PRId64 ", but the axis has %" PRId64, start->value,
            whole->value);
  return parts;
}
