// Builders of views and other data movement.
#include <inttypes.h>

#include "ir/build.h"

// Wider concatenations become trees, as a kernel takes only so many arguments.
enum { MAX_CONCAT = 24 };

static Node view_of(Op op, Node **x, Shape shape) {
  return (Node){.op = op, .dtype = (*x)->dtype, .shape = shape, .count = 1, .in = x};
}

Node *ir_reshape(Graph *g, Node *x, Shape shape) { return ir_reshape_named(g, x, shape, ""); }

Node *ir_reshape_named(Graph *g, Node *x, Shape shape, const char *name) {
  if (shape_count_now(&shape) != shape_count_now(&x->shape))
    ir_fail(g, "cannot reshape %s%s%s to %s", name, *name ? " of shape " : "",
            shape_text(g, &x->shape), shape_text(g, &shape));
  guard_equal(g, ir_size(g, x), shape_product(g, &shape, 0, shape.rank));
  Node proto = view_of(OP_RESHAPE, &x, shape);
  return ir_node(g, &proto);
}

Node *ir_flatten(Graph *g, Node *x, int from, int to) {
  if (from < 0 || from > to || to > ir_rank(x))
    ir_fail(g, "shape %s has too few axes", shape_text(g, &x->shape));
  Shape shape = {0};
  shape_extend(g, &shape, &x->shape, 0, from);
  shape_push(g, &shape, shape_product(g, &x->shape, from, to));
  shape_extend(g, &shape, &x->shape, to, ir_rank(x));
  return ir_reshape(g, x, shape);
}

Node *ir_unsqueeze(Graph *g, Node *x, int64_t axis) {
  int at = ir_axis(g, axis, ir_rank(x) + 1);
  return ir_flatten(g, x, at, at);
}

Node *ir_squeeze(Graph *g, Node *x, uint32_t axes) {
  Shape shape = {0};
  for (int i = 0; i < ir_rank(x); i++) {
    if (!(axes & axis_bit(i))) {
      shape_push(g, &shape, x->shape.dim[i]);
    } else if (!guard_is(g, x->shape.dim[i], 1)) {
      ir_fail(g, "axis %d of shape %s is not 1", i, shape_text(g, &x->shape));
    }
  }
  return ir_reshape(g, x, shape);
}

Node *ir_with_rank(Graph *g, Node *x, int rank) {
  if (ir_rank(x) > rank)
    ir_fail(g, "shape %s has more than %d axes", shape_text(g, &x->shape), rank);
  Shape shape = {0};
  while (shape.rank + ir_rank(x) < rank) shape_push(g, &shape, sym_int(g, 1));
  shape_extend(g, &shape, &x->shape, 0, ir_rank(x));
  return ir_reshape(g, x, shape);
}

Node *ir_broadcast(Graph *g, Node *x, Shape shape) {
  Shape joint = shape_broadcast(g, &x->shape, &shape);
  if (!shape_guard_equal(g, &joint, &shape))
    ir_fail(g, "shape %s does not broadcast to %s", shape_text(g, &x->shape),
            shape_text(g, &shape));
  Node proto = view_of(OP_BROADCAST, &x, shape);
  return ir_node(g, &proto);
}

Node *ir_transpose(Graph *g, Node *x, const int64_t *perm) {
  Node proto = view_of(OP_TRANSPOSE, &x, x->shape);
  proto.attrs = (Attrs){{0}};
  uint32_t taken = 0;
  for (int i = 0; i < ir_rank(x); i++) {
    int axis = ir_axis(g, perm[i], ir_rank(x));
    if (taken & axis_bit(axis)) ir_fail(g, "the permutation repeats axis %d", axis);
    taken |= axis_bit(axis);
    proto.attrs.transpose.perm[i] = axis;
    proto.shape.dim[i] = x->shape.dim[axis];
  }
  return ir_node(g, &proto);
}

Node *ir_move_axis(Graph *g, Node *x, int64_t from, int64_t to) {
  int source = ir_axis(g, from, ir_rank(x)), target = ir_axis(g, to, ir_rank(x));
  int64_t perm[MAX_RANK] = {0};
  for (int i = 0, next = 0; i < ir_rank(x); i++) {
    if (i != target && next == source) next++;
    perm[i] = i == target ? source : next++;
  }
  return ir_transpose(g, x, perm);
}

static void require_element(Graph *g, const Node *x, int axis, Sym *index) {
  if (guard_negative(g, index) || !guard_less(g, index, x->shape.dim[axis]))
    ir_fail(g, "element %" PRId64 " is outside axis %d of shape %s", index->value, axis,
            shape_text(g, &x->shape));
}

Node *ir_slice(Graph *g, Node *x, int64_t axis, Sym *start, Sym *count, int64_t step) {
  int at = ir_axis(g, axis, ir_rank(x));
  Node proto = view_of(OP_SLICE, &x, x->shape);
  proto.attrs = (Attrs){{0}};
  for (int i = 0; i < ir_rank(x); i++) {
    proto.attrs.slice.start[i] = i == at ? start : sym_int(g, 0);
    proto.attrs.slice.step[i] = 1;
  }
  // Any longer step takes one element at most.
  if (!sym_is(count, 1))
    proto.attrs.slice.step[at] = max64(min64(step, MAX_DIMENSION), -MAX_DIMENSION);
  proto.shape.dim[at] = count;
  if (count->value > 0) {
    require_element(g, x, at, start);
    require_element(
        g, x, at,
        sym_add(g, start, sym_times(g, sym_plus(g, count, -1), proto.attrs.slice.step[at])));
  }
  return ir_node(g, &proto);
}

Node *ir_part(Graph *g, Node *x, int64_t axis, int64_t start, int64_t count) {
  return ir_slice(g, x, axis, sym_int(g, start), sym_int(g, count), 1);
}

Node *ir_flip(Graph *g, Node *x, int64_t axis) {
  Sym *count = ir_dim(g, x, axis);
  return ir_slice(g, x, axis, sym_plus(g, count, -1), count, -1);
}

Node *ir_windows(Graph *g, Node *x, int64_t axis, Sym *count, Sym *size, Sym *stride,
                 Sym *dilation) {
  int at = ir_axis(g, axis, ir_rank(x));
  Sym *steps[] = {stride, dilation};
  for (int i = 0; i < 2; i++)
    if (guard_less(g, steps[i], sym_int(g, 1)) ||
        guard_less(g, sym_int(g, MAX_DIMENSION), steps[i]))
      ir_fail(g, "a stride or dilation is %" PRId64, steps[i]->value);
  Shape shape = {0};
  shape_extend(g, &shape, &x->shape, 0, at);
  shape_push(g, &shape, count);
  shape_push(g, &shape, size);
  shape_extend(g, &shape, &x->shape, at + 1, ir_rank(x));
  if (count->value > 0 && size->value > 0)
    require_element(g, x, at,
                    sym_add(g, sym_mul(g, sym_plus(g, count, -1), stride),
                            sym_mul(g, sym_plus(g, size, -1), dilation)));
  return ir_node(
      g, &(Node){OP_WINDOWS, x->dtype, shape, 1, &x, .attrs.windows = {at, stride, dilation}});
}

Node *ir_concat(Graph *g, Node **parts, int count, int64_t axis) {
  if (count < 1) ir_fail(g, "there is nothing to concatenate");
  if (count > MAX_CONCAT) {
    Node *groups[MAX_CONCAT];
    int size = (int)ceil_div(count, MAX_CONCAT), made = 0;
    for (int i = 0; i < count; i += size)
      groups[made++] = ir_concat(g, parts + i, (int)min64(size, count - i), axis);
    return ir_concat(g, groups, made, axis);
  }
  int at = ir_axis(g, axis, ir_rank(parts[0])), kept = 0;
  Node *filled[MAX_CONCAT];
  Shape shape = parts[0]->shape;
  Sym *total = sym_int(g, 0);
  for (int i = 0; i < count; i++) {
    if (ir_rank(parts[i]) > at) shape.dim[at] = parts[i]->shape.dim[at];
    if (parts[i]->dtype != parts[0]->dtype || !shape_guard_equal(g, &shape, &parts[i]->shape))
      ir_fail(g, "cannot concatenate %s %s and %s %s on axis %d", dtype_name(parts[0]->dtype),
              shape_text(g, &parts[0]->shape), dtype_name(parts[i]->dtype),
              shape_text(g, &parts[i]->shape), at);
    total = sym_add(g, total, shape.dim[at]);
    if (!shape_is_empty(&parts[i]->shape)) filled[kept++] = parts[i];
  }
  shape.dim[at] = total;
  return ir_node(g, &(Node){OP_CONCAT, parts[0]->dtype, shape, kept, filled, .attrs.concat = {at}});
}

Node *ir_concat2(Graph *g, Node *a, Node *b, int64_t axis) {
  return ir_concat(g, (Node *[]){a, b}, 2, axis);
}

Node *ir_pad(Graph *g, Node *x, int64_t axis, Sym *before, Sym *after, Node *value) {
  int at = ir_axis(g, axis, ir_rank(x));
  Sym *zero = sym_int(g, 0), *amounts[] = {before, after};
  for (int i = 0; i < 2; i++)
    if (guard_less(g, sym_int(g, MAX_DIMENSION), amounts[i]) ||
        guard_less(g, amounts[i], sym_int(g, -MAX_DIMENSION)))
      ir_refuse(g, "padding of %" PRId64 " is past the limit of 2^31 - 1", amounts[i]->value);
  Shape shape = x->shape;
  shape.dim[at] = sym_add(g, sym_add(g, before, after), shape.dim[at]);
  if (guard_negative(g, before) || guard_negative(g, after)) {
    Node *grown = ir_pad(g, x, at, sym_max(g, before, zero), sym_max(g, after, zero), value);
    return ir_slice(g, grown, at, sym_max(g, sym_sub(g, zero, before), zero), shape.dim[at], 1);
  }
  value = value ? ir_reshape(g, ir_cast(g, value, x->dtype), SCALAR_SHAPE) : ir_int(g, x->dtype, 0);
  if (shape_is_empty(&x->shape)) return ir_broadcast(g, value, shape);
  Node proto = {OP_PAD, x->dtype, shape, 2, (Node *[]){x, value}, .attrs = {{0}}};
  for (int i = 0; i < shape.rank; i++) proto.attrs.pad.before[i] = i == at ? before : zero;
  return ir_node(g, &proto);
}

Node *ir_gather(Graph *g, Node *x, Node *indices, int64_t axis) {
  int at = ir_axis(g, axis, ir_rank(x));
  Shape shape = {0};
  shape_extend(g, &shape, &x->shape, 0, at);
  shape_extend(g, &shape, &indices->shape, 0, ir_rank(indices));
  shape_extend(g, &shape, &x->shape, at + 1, ir_rank(x));
  if (shape_is_empty(&x->shape) && !shape_is_empty(&shape))
    ir_fail(g, "an index is out of range: the axis is empty");
  return ir_node(
      g, &(Node){OP_GATHER, x->dtype, shape, 2, (Node *[]){x, indices}, .attrs.gather = {at}});
}
