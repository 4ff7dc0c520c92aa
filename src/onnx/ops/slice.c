// Taking tensors apart and joining them.
#include <inttypes.h>

#include "onnx/indexing.h"
#include "onnx/registry.h"

static Sym *clamp_bound(Graph *g, Sym *bound, Sym *size, Sym *lowest, Sym *highest) {
  if (guard_negative(g, bound))
    bound = sym_add(g, sym_max(g, bound, sym_int(g, -(int64_t)MAX_DIMENSION - 1)), size);
  return sym_min(g, sym_max(g, bound, lowest), highest);
}

static Node *slice_axis(Graph *g, Node *x, int64_t axis, Sym *start, Sym *end, int64_t step) {
  Sym *size = ir_dim(g, x, axis), *zero = sym_int(g, 0);
  if (!step) ir_fail(g, "a step is 0");
  if (sym_is(size, 0)) return x;
  step = max64(min64(step, MAX_DIMENSION), -MAX_DIMENSION);
  Sym *highest = step > 0 ? size : sym_plus(g, size, -1);
  start = clamp_bound(g, start, size, zero, highest);
  end = clamp_bound(g, end, size, step > 0 ? zero : sym_int(g, -1), highest);
  Sym *span = sym_max(g, step > 0 ? sym_sub(g, end, start) : sym_sub(g, start, end), zero);
  return ir_slice(g, x, axis, start, sym_ceil_div(g, span, sym_int(g, step > 0 ? step : -step)),
                  step);
}

static void lower_slice(Lowering *l) {
  Ints old_starts = attr_ints(l, "starts"), old_ends = attr_ints(l, "ends"),
       axes = attr_ints(l, "axes");
  claim(l);
  Node *x = input(l, 0);
  Syms starts = sizes_operand(l, old_starts, 1), ends = sizes_operand(l, old_ends, 2);
  axes = axes_operand(l, axes, 3);
  Ints steps = axes_operand(l, (Ints){0}, 4);
  if (ends.count != starts.count || (axes.count && axes.count != starts.count) ||
      (steps.count && steps.count != starts.count))
    ir_fail(l->g, "starts, ends, axes and steps differ in length");
  axes_set(l->g, axes, ir_rank(x));
  for (int i = 0; i < starts.count; i++)
    x = slice_axis(l->g, x, axes.count ? axes.items[i] : i, starts.items[i], ends.items[i],
                   steps.count ? steps.items[i] : 1);
  output(l, 0, x);
}

static void lower_concat(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 1);
  claim(l);
  Node **parts = NEW(l->g->arena, Node *, input_count(l));
  bool has_elements = false;
  for (int i = 0; i < input_count(l); i++) has_elements |= !shape_is_empty(&input(l, i)->shape);
  // As in ONNX Runtime, a part that adds nothing to the axis may have any other sizes.
  int count = 0;
  for (int i = 0; i < input_count(l); i++)
    if (!has_elements || !sym_is(ir_dim(l->g, input(l, i), axis), 0)) parts[count++] = input(l, i);
  output(l, 0, ir_concat(l->g, parts, count, axis));
}

// Parts of one size. From version 18 the last may be smaller.
static Syms even_sizes(Lowering *l, Sym *whole) {
  Graph *g = l->g;
  Syms sizes = {output_count(l), NEW(g->arena, Sym *, output_count(l))};
  Sym *count = sym_int(g, sizes.count), *size = sym_exact_div(g, whole, count);
  if (l->version < 18 && whole->value % sizes.count)
    ir_fail(g, "an axis of %" PRId64 " has no %d equal parts", whole->value, sizes.count);
  if (!size) size = l->version < 18 ? sym_div(g, whole, count) : sym_ceil_div(g, whole, count);
  for (int i = 0; i < sizes.count; i++) {
    Sym *left = sym_max(g, sym_sub(g, whole, sym_times(g, size, i)), sym_int(g, 0));
    sizes.items[i] = l->version >= 18 && guard_less(g, left, size) ? left : size;
  }
  return sizes;
}

static void lower_split(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 0), count = attr_int(l, "num_outputs", output_count(l));
  Ints old_sizes = attr_ints(l, "split");
  claim(l);
  Node *x = input(l, 0);
  Syms sizes = sizes_operand(l, old_sizes, 1);
  if (!sizes.count) sizes = even_sizes(l, ir_dim(l->g, x, axis));
  if (sizes.count != output_count(l) || count != output_count(l))
    ir_fail(l->g, "the number of parts differs from that of the %d outputs", output_count(l));
  Node **parts = split_parts(l->g, x, axis, sizes);
  for (int i = 0; i < sizes.count; i++) output(l, i, parts[i]);
}

const OnnxOp slice_ops[] = {
    {"", "Slice", 1, OPSET_REVIEWED, 5, lower_slice, .flags = TAKES_STORAGE},
    {"", "Concat", 1, OPSET_REVIEWED, ANY_COUNT, lower_concat, .flags = TAKES_STORAGE},
    {"", "Split", 1, OPSET_REVIEWED, 2, lower_split, .flags = TAKES_STORAGE},
    {0},
};
