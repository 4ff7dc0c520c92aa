// Convolutions: plain, transposed and deformable, and Col2Im.
#include <inttypes.h>

#include "onnx/activations.h"
#include "onnx/convolution.h"
#include "onnx/sampling.h"

static const WeightLayout conv_weight = {.input = 1, .permutation = inputs_last};

static void lower_conv(Lowering *l) {
  Window window = convolution_attributes(l);
  claim(l);
  output(l, 0, convolve(l->g, input(l, 0), input(l, 1), optional_input(l, 2), &window));
}

static void lower_fused_conv(Lowering *l) {
  Window window = convolution_attributes(l);
  const char *name = attr_string(l, "activation", "");
  const OnnxAttr *given = attr_find(l, "activation_params", ATTR_FLOATS);
  const Activation *known = activation_find(name);
  if (*name && !known) decline(l, "attribute activation is \"%s\"", name);
  Activation activation = known ? *known : (Activation){0};
  if (given && given->count > 0) activation.alpha = given->floats[0];
  if (given && given->count > 1) activation.beta = given->floats[1];
  claim(l);
  Node *y = convolve(l->g, input(l, 0), input(l, 1), optional_input(l, 2), &window);
  if (has_input(l, 3)) y = ir_add(l->g, y, input(l, 3));
  output(l, 0, known ? activation_apply(l->g, &activation, y) : y);
}

static _Noreturn void fail_weight(Graph *g, const Node *x, const Node *weight, int64_t groups) {
  ir_fail(g, "input %s and weight %s do not fit in %" PRId64 " groups", shape_text(g, &x->shape),
          shape_text(g, &weight->shape), groups);
}

static bool divides(Graph *g, int64_t divisor, Sym *size) {
  return guard_is(g, sym_mod(g, size, sym_int(g, divisor)), 0);
}

// ---- ConvTranspose
//
// Input i and tap k meet at position i * stride + k. So the positions with remainder r, a phase,
// are an ordinary convolution with the taps r, r + stride, .. in reverse. Phases with as many taps
// are computed at once, as output channels, and then all are interleaved.

typedef struct {
  Window window;
  Ints output_padding, output_shape;
} Transposed;

typedef struct {
  int64_t stride;
  Sym *phases;           // those that have taps
  Sym *longer;           // how many of the first have one more than the others
  Sym *first, *outputs;  // the part of the interleaved phases that is the result
} Phases;

// How many outputs there are along an axis. It sets the number of positions cropped before them.
static Sym *transposed_size(Graph *g, const Transposed *t, int axis, int axes, WindowAxis *along) {
  Sym *full = sym_plus(g, window_reach(g, along, along->size),
                       window_setting(g, "output_padding", t->output_padding, axes, axis, 0));
  Ints given = t->output_shape;
  if (given.count == axes + 2) given = (Ints){axes, given.items + 2};
  if (!given.count && t->window.auto_pad < PAD_SAME_UPPER)
    return sym_sub(g, full, sym_add(g, along->before, along->after));
  Sym *outputs = given.count ? sym_int(g, window_setting(g, "output_shape", given, axes, axis, 1))
                             : sym_min(g, full, sym_times(g, along->size, along->stride));
  Sym *total = sym_max(g, sym_sub(g, full, outputs), sym_int(g, 0));
  along->before =
      sym_div(g, sym_plus(g, total, t->window.auto_pad != PAD_SAME_UPPER), sym_int(g, 2));
  return outputs;
}

// Turns `along` into the window of the convolution that gives the phases.
static Phases plan_phases(Graph *g, WindowAxis *along, Sym *outputs) {
  Sym *stride = sym_int(g, along->stride), *cropped = along->before;
  Phases phases = {along->stride, sym_min(g, stride, along->taps), NULL,
                   sym_mod(g, cropped, stride), outputs};
  phases.longer = sym_mod(g, along->taps, phases.phases);
  Sym *end = sym_ceil_div(g, sym_add(g, cropped, outputs), stride);
  along->taps = sym_ceil_div(g, along->taps, stride);
  along->span = sym_plus(g, sym_times(g, sym_plus(g, along->taps, -1), along->dilation), 1);
  along->before = sym_sub(g, sym_plus(g, along->span, -1), sym_div(g, cropped, stride));
  along->after = sym_sub(g, end, along->size);
  along->stride = 1;
  return phases;
}

// Joins `axis` and the next, which is first filled up with zeros to `stride`.
static Node *interleave(Graph *g, Node *x, int axis, int64_t stride) {
  Sym *missing = sym_sub(g, sym_int(g, stride), ir_dim(g, x, axis + 1));
  return ir_flatten(g, ir_pad(g, x, axis + 1, sym_int(g, 0), missing, NULL), axis, axis + 2);
}

// From [in, out / groups, taps..] to [groups, phases.., out / groups, taps.., in / groups].
static Node *phase_weight(Graph *g, Node *weight, int64_t groups, const WindowAxis *along,
                          const Phases *phases) {
  int axes = ir_rank(weight) - 2;
  Shape shape = SHAPE(sym_int(g, groups), sym_div(g, ir_dim(g, weight, 0), sym_int(g, groups)),
                      ir_dim(g, weight, 1));
  for (int i = 0; i < axes; i++) {
    Sym *missing =
        sym_sub(g, sym_mul(g, along[i].taps, phases[i].phases), ir_dim(g, weight, i + 2));
    weight = ir_pad(g, weight, i + 2, sym_int(g, 0), missing, NULL);
    shape_push(g, &shape, along[i].taps);
    shape_push(g, &shape, phases[i].phases);
  }
  weight = ir_reshape(g, weight, shape);
  for (int i = 0; i < axes; i++) {
    weight = ir_flip(g, weight, 3 + 2 * i);
    weight = ir_move_axis(g, weight, 4 + 2 * i, 1 + i);
  }
  return ir_move_axis(g, weight, 1 + axes, -1);
}

// Gives [batch, spatial.., groups, phases.., channels]. From `axis` on, the shorter phases go apart
// and drop their tap of zeros, which would make NaN of an infinity.
static Node *convolve_phases(Graph *g, Node *x, Node *weight, const WindowAxis *along,
                             const Phases *phases, int axis) {
  int axes = ir_rank(x) - 2;
  if (axis == axes) {
    Node *y = convolve_channels_last(g, x, ir_flatten(g, weight, 0, axes + 2),
                                     guard_value(g, ir_dim(g, weight, 0)), along);
    Shape shape = y->shape;
    shape.rank--;
    shape_extend(g, &shape, &weight->shape, 0, axes + 2);
    return ir_reshape(g, y, shape);
  }
  Sym *longer = phases[axis].longer;
  if (guard_is(g, longer, 0)) return convolve_phases(g, x, weight, along, phases, axis + 1);
  WindowAxis *shorter = arena_copy(g->arena, along, axes * sizeof *along), *own = &shorter[axis];
  own->taps = sym_plus(g, own->taps, -1);
  own->span = sym_plus(g, own->span, -1);
  own->before = sym_plus(g, own->before, -1);
  Node *first = ir_slice(g, weight, 1 + axis, sym_int(g, 0), longer, 1);
  Node *rest = ir_slice(g, weight, 1 + axis, longer, sym_sub(g, phases[axis].phases, longer), 1);
  rest = ir_slice(g, rest, axes + 2 + axis, sym_int(g, 1), own->taps, 1);
  return ir_concat2(g, convolve_phases(g, x, first, along, phases, axis + 1),
                    convolve_phases(g, x, rest, shorter, phases, axis + 1), axes + 2 + axis);
}

// From those to [batch, outputs.., groups * channels].
static Node *join_phases(Graph *g, Node *y, int axes, const Phases *phases) {
  for (int i = 0; i < axes; i++) y = ir_move_axis(g, y, axes + 2 + i, 2 + 2 * i);
  for (int i = 0; i < axes; i++) y = interleave(g, y, i + 1, phases[i].stride);
  y = ir_flatten(g, y, axes + 1, axes + 3);
  for (int i = 0; i < axes; i++) y = ir_slice(g, y, i + 1, phases[i].first, phases[i].outputs, 1);
  return y;
}

static void lower_conv_transpose(Lowering *l) {
  Transposed t = {convolution_attributes(l), attr_ints(l, "output_padding"),
                  attr_ints(l, "output_shape")};
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *weight = input(l, 1), *bias = optional_input(l, 2);
  int axes = spatial_axes(g, x);
  int64_t groups = t.window.groups;
  if (ir_rank(weight) != ir_rank(x) || !guard_equal(g, ir_dim(g, x, 1), ir_dim(g, weight, 0)) ||
      !divides(g, groups, ir_dim(g, x, 1)))
    fail_weight(g, x, weight, groups);
  x = ir_move_axis(g, x, 1, -1);
  WindowAxis along[MAX_RANK] = {0};
  Phases phases[MAX_RANK] = {0};
  for (int i = 0; i < axes; i++) {
    along[i] = window_axis(g, &t.window, i, axes, ir_dim(g, x, i + 1), ir_dim(g, weight, i + 2));
    Sym *outputs = transposed_size(g, &t, i, axes, &along[i]);
    if (guard_less(g, outputs, sym_int(g, 1)))
      ir_fail(g, "axis %d of the output would have size %" PRId64, i + 2, outputs->value);
    if (along[i].stride > 1 && along[i].dilation > 1) {  // the phases would be uneven
      x = interleave(g, ir_unsqueeze(g, x, i + 2), i + 1, along[i].stride);
      along[i].size = ir_dim(g, x, i + 1);
      along[i].stride = 1;
    }
    phases[i] = plan_phases(g, &along[i], outputs);
  }
  Node *y = convolve_phases(g, x, phase_weight(g, weight, groups, along, phases), along, phases, 0);
  y = ir_move_axis(g, join_phases(g, y, axes, phases), -1, 1);
  output(l, 0, bias ? ir_add(g, y, per_channel(g, bias, y)) : y);
}

// ---- DeformConv: the windows are sampled, and then meet the weight as in a convolution.

// An operand [batch, groups * taps * width, outputs..] as [batch, outputs, taps, groups, width].
static Node *per_tap(Graph *g, const char *name, Node *operand, Shape outputs, Sym *groups,
                     Sym *taps, int width) {
  outputs.dim[1] = sym_times(g, sym_mul(g, groups, taps), width);
  require_shape(g, operand, outputs, name);
  Shape split = SHAPE(outputs.dim[0], groups, taps, sym_int(g, width),
                      shape_product(g, &outputs, 2, outputs.rank));
  return ir_transpose(g, ir_reshape(g, operand, split), (int64_t[]){0, 4, 2, 1, 3});
}

// The coordinate on `axis` of each element of a map of `shape`, from axis 2 on, times `step`.
static Node *spatial_coordinate(Graph *g, const Shape *shape, int axis, int64_t step) {
  Node *place = ir_iota(g, I64, shape_product(g, shape, 2, shape->rank));
  place = ir_div(g, place, ir_sym(g, I64, shape_product(g, shape, axis + 1, shape->rank)));
  return ir_with(g, OP_MUL, ir_binary(g, OP_REM, place, ir_sym(g, I64, shape->dim[axis])),
                 (double)step);
}

static void lower_deform_conv(Lowering *l) {
  Window window = convolution_attributes(l);
  int64_t offset_groups = attr_int(l, "offset_group", 1);
  if (offset_groups < 1 || offset_groups > MAX_DIMENSION)
    decline(l, "attribute offset_group is %" PRId64, offset_groups);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *weight = input(l, 1), *bias = optional_input(l, 3);
  int axes = spatial_axes(g, x);
  Shape shape = convolve(g, x, weight, bias, &window)->shape;
  if (!divides(g, offset_groups, ir_dim(g, x, 1))) fail_weight(g, x, weight, offset_groups);
  Sym *batch = ir_dim(g, x, 0), *groups = sym_int(g, offset_groups), *one = sym_int(g, 1);
  Sym *taps = shape_product(g, &weight->shape, 2, axes + 2);
  Node *offsets = ir_widen(g, per_tap(g, "offset", input(l, 2), shape, groups, taps, axes));
  Sym *maps = sym_mul(g, batch, groups);
  Points points = {
      .axes = axes,
      .map = ir_reshape(g, ir_iota(g, I64, maps), SHAPE(batch, one, one, groups, one))};
  for (int i = 0; i < axes; i++) {
    WindowAxis along =
        window_axis(g, &window, i, axes, ir_dim(g, x, i + 2), ir_dim(g, weight, i + 2));
    Node *place = ir_add(g, ir_unsqueeze(g, spatial_coordinate(g, &shape, i + 2, along.stride), 1),
                         spatial_coordinate(g, &weight->shape, i + 2, along.dilation));
    place = ir_cast(g, ir_sub(g, place, ir_sym(g, I64, along.before)), offsets->dtype);
    place = ir_add(g, ir_unsqueeze(g, ir_unsqueeze(g, place, 2), 3), ir_part(g, offsets, 4, i, 1));
    points.place[i] = clamp_finite(g, place);
    points.size[i] = along.size;
  }
  Node *table = ir_reshape(
      g, x,
      SHAPE(maps, sym_div(g, ir_dim(g, x, 1), groups), shape_product(g, &x->shape, 2, axes + 2)));
  table = ir_flatten(g, ir_move_axis(g, table, 1, 2), 0, 2);
  Filter filter = {.interpolation = SAMPLE_LINEAR, .outside = OUTSIDE_ZERO};
  Node *windows = sample_maps(g, OP_ADD, table, &filter, &points);
  if (has_input(l, 4))
    windows =
        ir_mul(g, windows, ir_widen(g, per_tap(g, "mask", input(l, 4), shape, groups, taps, 1)));
  windows = ir_flatten(g, ir_flatten(g, ir_cast(g, windows, x->dtype), 3, 5), 1, 3);
  int64_t stride = guard_value(g, taps);
  Window apart = {.strides = {1, &stride}, .groups = window.groups};
  weight = ir_move_axis(g, ir_flatten(g, ir_move_axis(g, weight, 1, -1), 1, axes + 1), 2, 1);
  output(l, 0,
         ir_reshape(g, convolve(g, ir_move_axis(g, windows, 2, 1), weight, bias, &apart), shape));
}

// ---- Col2Im

// Sums, for each position of the image, the elements of `axis`, [taps * windows], that lie on it.
static Node *overlap_axis(Graph *g, Node *x, int axis, const WindowAxis *along, Sym *windows) {
  Node *place = ir_add(g, ir_iota_along(g, I64, along->size, 0, 2), ir_sym(g, I64, along->before));
  Node *stride = ir_int(g, I64, along->stride), *dilation = ir_int(g, I64, along->dilation);
  Node *window, *tap;
  if (along->dilation == 1) {  // only the last few windows before a position reach it
    Sym *few = sym_min(g, sym_ceil_div(g, along->taps, sym_int(g, along->stride)), windows);
    window = ir_sub(g, clamp_index(g, ir_div(g, place, stride), windows), ir_iota(g, I64, few));
    tap = ir_sub(g, place, ir_mul(g, window, stride));
  } else {
    tap = ir_iota(g, I64, along->taps);
    window = ir_div(g, ir_sub(g, place, ir_mul(g, tap, dilation)), stride);
  }
  Node *lands =
      ir_binary(g, OP_EQ, place, ir_add(g, ir_mul(g, window, stride), ir_mul(g, tap, dilation)));
  lands = ir_binary(g, OP_AND, lands,
                    ir_binary(g, OP_AND, index_is_inside(g, window, windows),
                              index_is_inside(g, tap, along->taps)));
  Node *index = ir_select(g, lands, ir_add(g, ir_mul(g, tap, ir_sym(g, I64, windows)), window),
                          ir_int(g, I64, 0));
  for (int i = axis + 1; i < ir_rank(x); i++) lands = ir_unsqueeze(g, lands, -1);
  Node *parts = ir_select(g, lands, ir_gather(g, x, index, axis), ir_int(g, x->dtype, 0));
  return ir_squeeze(g, ir_reduce(g, x->dtype == BOOL ? OP_MAX : OP_ADD, parts, axis_bit(axis + 1)),
                    axis_bit(axis + 1));
}

static void lower_col2im(Lowering *l) {
  Window window = pool_attributes(l);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  Shape image = read_shape(l, input(l, 1)), block = read_shape(l, input(l, 2));
  int axes = image.rank;
  if (ir_rank(x) != 3 || !axes || block.rank != axes)
    ir_fail(g, "input %s, image %s and block %s do not fit in rank", shape_text(g, &x->shape),
            shape_text(g, &image), shape_text(g, &block));
  WindowAxis along[MAX_RANK] = {0};
  Shape windows = {0};
  for (int i = 0; i < axes; i++) {
    Sym *sizes[] = {image.dim[i], block.dim[i]};
    for (int j = 0; j < 2; j++)
      if (guard_less(g, sizes[j], sym_int(g, 1)) ||
          guard_less(g, sym_int(g, MAX_DIMENSION), sizes[j]))
        ir_fail(g, "a size of the image or the block is %" PRId64, sizes[j]->value);
    along[i] = window_axis(g, &window, i, axes, image.dim[i], block.dim[i]);
    shape_push(g, &windows, sym_max(g, window_count(g, &along[i]), sym_int(g, 0)));
  }
  Sym *taps = shape_product(g, &block, 0, axes);
  if (!guard_is(g, sym_mod(g, ir_dim(g, x, 1), taps), 0) ||
      !guard_equal(g, ir_dim(g, x, 2), shape_product(g, &windows, 0, axes)))
    ir_fail(g, "input %s does not hold %s blocks of %s", shape_text(g, &x->shape),
            shape_text(g, &windows), shape_text(g, &block));
  Shape split = SHAPE(ir_dim(g, x, 0), sym_div(g, ir_dim(g, x, 1), taps));
  shape_extend(g, &split, &block, 0, axes);
  shape_extend(g, &split, &windows, 0, axes);
  Node *y = ir_reshape(g, ir_widen(g, x), split);
  for (int i = 0; i < axes; i++)
    y = ir_flatten(g, ir_move_axis(g, y, axes + 2, i + 3), i + 2, i + 4);
  for (int i = 0; i < axes; i++) y = overlap_axis(g, y, i + 2, &along[i], windows.dim[i]);
  output(l, 0, ir_cast(g, y, x->dtype));
}

const OnnxOp conv_ops[] = {
    {"", "Conv", 1, OPSET_REVIEWED, 3, lower_conv, .weight = &conv_weight},
    {MICROSOFT, "FusedConv", 1, 1, 4, lower_fused_conv, .weight = &conv_weight},
    {"", "ConvTranspose", 1, OPSET_REVIEWED, 3, lower_conv_transpose},
    {"", "DeformConv", 19, OPSET_REVIEWED, 5, lower_deform_conv, .weight = &conv_weight},
    {"", "Col2Im", 18, OPSET_REVIEWED, 3, lower_col2im},
    {0},
};
