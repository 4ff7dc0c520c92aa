// Padding and cropping.
#include <inttypes.h>

#include "onnx/indexing.h"
#include "onnx/registry.h"

typedef enum { PAD_CONSTANT, PAD_REFLECT, PAD_EDGE, PAD_WRAP } PadMode;

// The element of an axis of `size` that stands at each of `places`, which may lie outside it.
static Node *source_places(Graph *g, PadMode mode, Node *places, Sym *size) {
  if (mode == PAD_EDGE) return clamp_index(g, places, size);
  if (mode == PAD_REFLECT) return mirror_index(g, places, size, true);
  Node *period = ir_sym(g, I64, size), *rest = ir_binary(g, OP_REM, places, period);
  return ir_select(g, ir_with(g, OP_LT, rest, 0), ir_add(g, rest, period), rest);
}

// Negative amounts crop first; what is left is then continued.
static Node *continue_axis(Graph *g, PadMode mode, Node *x, int64_t axis, Sym *before, Sym *after) {
  Sym *zero = sym_int(g, 0);
  x = ir_pad(g, x, axis, sym_min(g, before, zero), sym_min(g, after, zero), NULL);
  before = sym_max(g, before, zero), after = sym_max(g, after, zero);
  if (guard_is(g, before, 0) && guard_is(g, after, 0)) return x;
  // This checks the amounts, and gives the shape.
  Node *padded = ir_pad(g, x, axis, before, after, NULL);
  if (shape_is_empty(&padded->shape)) return padded;
  if (shape_is_empty(&x->shape)) ir_fail(g, "an empty axis can only be padded with a constant");
  Node *places = ir_sub(g, ir_iota(g, I64, ir_dim(g, padded, axis)), ir_sym(g, I64, before));
  return ir_gather(g, x, source_places(g, mode, places, ir_dim(g, x, axis)), axis);
}

static void lower_pad(Lowering *l) {
  PadMode mode =
      attr_choice(l, "mode", (const char *[]){"constant", "reflect", "edge", "wrap", NULL});
  Ints old_pads = attr_ints(l, l->version < 2 ? "paddings" : "pads");
  double old_value = attr_float(l, "value", 0);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *given = optional_input(l, 2);
  Node *value = given && !shape_is_empty(&given->shape) ? scalar_input(l, 2)
                                                        : ir_float(g, x->dtype, old_value);
  Syms pads = sizes_operand(l, old_pads, 1);
  Ints axes = axes_operand(l, (Ints){ir_rank(x), NULL}, 3);
  if (axes.items) axes_set(g, axes, ir_rank(x));
  if (pads.count != 2 * axes.count)
    ir_fail(g, "there are %d pads for %d axes", pads.count, axes.count);
  for (int i = 0; i < axes.count; i++) {
    int64_t axis = axes.items ? axes.items[i] : i;
    Sym *before = pads.items[i], *after = pads.items[axes.count + i];
    x = mode == PAD_CONSTANT ? ir_pad(g, x, axis, before, after, value)
                             : continue_axis(g, mode, x, axis, before, after);
  }
  output(l, 0, x);
}

static void lower_center_crop_pad(Lowering *l) {
  Ints axes = attr_ints(l, "axes");
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  Syms sizes = read_syms(l, input(l, 1));
  axes_set(g, axes, ir_rank(x));
  int count = axes.count ? axes.count : ir_rank(x);
  if (sizes.count != count) ir_fail(g, "there are %d sizes for %d axes", sizes.count, count);
  Sym *zero = sym_int(g, 0), *two = sym_int(g, 2);
  for (int i = 0; i < count; i++) {
    int64_t axis = axes.count ? axes.items[i] : i;
    if (guard_negative(g, sizes.items[i])) ir_fail(g, "a size is %" PRId64, sizes.items[i]->value);
    Sym *growth = sym_sub(g, sizes.items[i], ir_dim(g, x, axis));
    // The odd element is added, or taken away, at the end.
    Sym *before = guard_negative(g, growth)
                      ? sym_sub(g, zero, sym_div(g, sym_sub(g, zero, growth), two))
                      : sym_div(g, growth, two);
    x = ir_pad(g, x, axis, before, sym_sub(g, growth, before), NULL);
  }
  output(l, 0, x);
}

const OnnxOp pad_ops[] = {
    {"", "Pad", 1, OPSET_REVIEWED, 4, lower_pad, .flags = TAKES_STORAGE},
    {"", "CenterCropPad", 18, OPSET_REVIEWED, 2, lower_center_crop_pad},
    {0},
};
