// Sliding windows: their geometry, and convolution and pooling with channels first.
#include "onnx/convolution.h"

#include <inttypes.h>
#include <string.h>

static Window window_attributes(Lowering *l) {
  static const char *const paddings[] = {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", NULL};
  bool unset = !strcmp(attr_string(l, "auto_pad", ""), "");  // as some exporters write NOTSET
  return (Window){.kernel = attr_ints(l, "kernel_shape"),
                  .strides = attr_ints(l, "strides"),
                  .dilations = attr_ints(l, "dilations"),
                  .pads = attr_ints(l, "pads"),
                  .auto_pad = unset ? PAD_EXPLICIT : attr_choice(l, "auto_pad", paddings),
                  .groups = 1};
}

Window convolution_attributes(Lowering *l) {
  Window window = window_attributes(l);
  window.groups = attr_int(l, "group", 1);
  if (window.groups < 1 || window.groups > MAX_DIMENSION)
    decline(l, "attribute group is %" PRId64, window.groups);
  return window;
}

Window pool_attributes(Lowering *l) {
  Window window = window_attributes(l);
  window.ceil_mode = attr_int(l, "ceil_mode", 0);
  return window;
}

int spatial_axes(Graph *g, const Node *x) {
  if (ir_rank(x) < 3)
    ir_fail(g, "the input has shape %s, with no axis after batch and channels",
            shape_text(g, &x->shape));
  return ir_rank(x) - 2;
}

int64_t window_setting(Graph *g, const char *name, Ints list, int count, int index,
                       int64_t lowest) {
  if (!list.count) return lowest;
  if (list.count != count) ir_fail(g, "%s has %d entries in place of %d", name, list.count, count);
  if (list.items[index] < lowest || list.items[index] > MAX_DIMENSION)
    ir_fail(g, "%s holds %" PRId64, name, list.items[index]);
  return list.items[index];
}

WindowAxis window_axis(Graph *g, const Window *window, int axis, int axes, Sym *size, Sym *taps) {
  Sym *zero = sym_int(g, 0);
  int64_t declared = window_setting(g, "kernel_shape", window->kernel, axes, axis, 1);
  if (!taps && !window->kernel.count) ir_fail(g, "kernel_shape is missing");
  if (taps && window->kernel.count && !guard_is(g, taps, declared))
    ir_fail(g, "kernel_shape holds %" PRId64 ", but the weight has %" PRId64 " taps", declared,
            taps->value);
  WindowAxis along = {.size = size,
                      .taps = taps ? taps : sym_int(g, declared),
                      .before = zero,
                      .after = zero,
                      .stride = window_setting(g, "strides", window->strides, axes, axis, 1),
                      .dilation = window_setting(g, "dilations", window->dilations, axes, axis, 1)};
  along.span = sym_plus(g, sym_times(g, sym_plus(g, along.taps, -1), along.dilation), 1);
  if (window->auto_pad == PAD_EXPLICIT) {
    along.before = sym_int(g, window_setting(g, "pads", window->pads, 2 * axes, axis, 0));
    along.after = sym_int(g, window_setting(g, "pads", window->pads, 2 * axes, axes + axis, 0));
  } else if (window->auto_pad != PAD_VALID) {
    // The last window starts `rest` elements before the last element.
    Sym *rest = sym_mod(g, sym_plus(g, size, -1), sym_int(g, along.stride));
    Sym *total = sym_max(g, sym_sub(g, sym_plus(g, along.span, -1), rest), zero);
    along.before =
        sym_div(g, sym_plus(g, total, window->auto_pad == PAD_SAME_LOWER), sym_int(g, 2));
    along.after = sym_sub(g, total, along.before);
  }
  return along;
}

// How far a window can move within the padded axis.
static Sym *window_room(Graph *g, const WindowAxis *along) {
  return sym_sub(g, sym_add(g, along->size, sym_add(g, along->before, along->after)), along->span);
}

Sym *window_count(Graph *g, const WindowAxis *along) {
  return sym_plus(g, sym_div(g, window_room(g, along), sym_int(g, along->stride)), 1);
}

Sym *window_reach(Graph *g, const WindowAxis *along, Sym *outputs) {
  return sym_add(g, sym_times(g, sym_plus(g, outputs, -1), along->stride), along->span);
}

Node *slide_window(Graph *g, Node *x, int axis, const WindowAxis *along, Sym *outputs,
                   Node *filler) {
  Sym *reach = window_reach(g, along, outputs);
  Sym *after = sym_sub(g, reach, sym_add(g, along->before, along->size));
  Sym *floored = window_count(g, along);
  if (sym_same(outputs, floored) && along->after->lowest >= 0) after = along->after;
  x = ir_pad(g, x, axis, along->before, sym_max(g, after, sym_int(g, 0)), filler);
  return ir_windows(g, x, axis, outputs, along->taps, sym_int(g, along->stride),
                    sym_int(g, along->dilation));
}

static void require_vector(Graph *g, const Node *vector, Sym *channels) {
  if (ir_rank(vector) != 1 || !guard_equal(g, ir_dim(g, vector, 0), channels))
    ir_fail(g, "an operand of shape %s does not fit %" PRId64 " channels",
            shape_text(g, &vector->shape), channels->value);
}

Node *per_channel(Graph *g, Node *vector, const Node *x) {
  require_vector(g, vector, ir_dim(g, x, 1));
  while (ir_rank(vector) < ir_rank(x) - 1) vector = ir_unsqueeze(g, vector, -1);
  return vector;
}

bool inputs_last(const OnnxNode *node, int rank, int64_t *out_perm) {
  (void)node;
  for (int i = 0; i < rank; i++) out_perm[i] = i == 0 ? 0 : i == rank - 1 ? 1 : i + 1;
  return rank > 2;
}

// One spatial axis fewer: the first one's outputs join the batch, and its taps the channels.
static Node *convolve_unrolled(Graph *g, Node *x, Node *weight, int64_t groups,
                               const WindowAxis *along) {
  int rank = ir_rank(x);
  Sym *batch = ir_dim(g, x, 0);
  Sym *outputs = window_count(g, along);
  x = ir_flatten(g, slide_window(g, x, 1, along, outputs, NULL), 0, 2);
  x = ir_flatten(g, ir_move_axis(g, x, 1, -1), rank - 2, rank);
  weight = ir_flatten(g, ir_move_axis(g, weight, 1, -1), rank - 2, rank);
  Node *y = convolve_channels_last(g, x, weight, groups, along + 1);
  Shape shape = SHAPE(batch, outputs);
  shape_extend(g, &shape, &y->shape, 1, ir_rank(y));
  return ir_reshape(g, y, shape);
}

Node *convolve_channels_last(Graph *g, Node *x, Node *weight, int64_t groups,
                             const WindowAxis *along) {
  int axes = ir_rank(x) - 2;
  if (axes > MAX_CONV_AXES) return convolve_unrolled(g, x, weight, groups, along);
  Convolution conv = {.groups = groups};
  for (int i = 0; i < axes; i++) {
    conv.stride[i] = along[i].stride;
    conv.dilation[i] = along[i].dilation;
    conv.before[i] = along[i].before;
    conv.after[i] = along[i].after;
  }
  return ir_conv(g, x, weight, &conv);
}

Node *convolve(Graph *g, Node *x, Node *weight, Node *bias, const Window *window) {
  int axes = spatial_axes(g, x);
  if (ir_rank(weight) != ir_rank(x))
    ir_fail(g, "input %s and weight %s differ in rank", shape_text(g, &x->shape),
            shape_text(g, &weight->shape));
  WindowAxis along[MAX_RANK] = {0};
  for (int i = 0; i < axes; i++)
    along[i] = window_axis(g, window, i, axes, ir_dim(g, x, i + 2), ir_dim(g, weight, i + 2));
  Node *y = convolve_channels_last(g, ir_move_axis(g, x, 1, -1), ir_move_axis(g, weight, 1, -1),
                                   window->groups, along);
  if (bias) {
    require_vector(g, bias, ir_dim(g, y, -1));
    y = ir_add(g, y, bias);
  }
  return ir_move_axis(g, y, -1, 1);
}

Pool pool_over(Graph *g, const Node *x, const Window *window) {
  Pool pool = {.axes = spatial_axes(g, x)};
  for (int i = 0; i < pool.axes; i++) {
    WindowAxis along = window_axis(g, window, i, pool.axes, ir_dim(g, x, i + 2), NULL);
    Sym *room = window_room(g, &along), *stride = sym_int(g, along.stride);
    Sym *outputs = window_count(g, &along);
    if (window->ceil_mode)  // but no window starts in the padding at the end
      outputs = sym_min(g, sym_plus(g, sym_ceil_div(g, room, stride), 1),
                        sym_ceil_div(g, sym_add(g, along.size, along.before), stride));
    // ONNX's shape inference rounds towards 0: a kernel a little larger than the input fits once.
    if (guard_negative(g, room)) outputs = sym_plus(g, sym_ceil_div(g, room, stride), 1);
    if (guard_negative(g, outputs))
      ir_fail(g, "the kernel is larger than input %s", shape_text(g, &x->shape));
    pool.along[i] = along;
    pool.outputs[i] = outputs;
  }
  return pool;
}

Node *pool_reduce(Graph *g, Op combine, Node *x, const Pool *pool) {
  enum { LARGE_WINDOW = 32 };
  Node *filler = ir_scalar(g, x->dtype, scalar_identity(combine, x->dtype));
  // All axes at once, unless the window is large, or its taps would be more axes than a tensor has.
  Sym *window = sym_int(g, 1);
  for (int i = 0; i < pool->axes; i++)
    window = sym_min(g, sym_mul(g, window, pool->along[i].taps), sym_int(g, LARGE_WINDOW));
  bool by_axis = sym_is(window, LARGE_WINDOW) && !(combine == OP_ADD && dtype_is_half(x->dtype));
  for (int end = pool->axes; end > 0;) {
    int first = by_axis ? end - 1 : (int)max64(0, end - (MAX_RANK - ir_rank(x)));
    uint32_t taps = 0;
    for (int i = end - 1; i >= first; i--) {
      x = slide_window(g, x, i + 2, &pool->along[i], pool->outputs[i], filler);
      taps = taps << 1 | axis_bit(i + 3);
    }
    x = ir_squeeze(g, ir_reduce(g, combine, x, taps), taps);
    end = first;
  }
  return x;
}

// How many taps of each window along an axis count towards its average, as a vector or a scalar.
static Node *counted_taps(Graph *g, const WindowAxis *along, Sym *outputs, bool count_padding) {
  Node *taps = ir_sym(g, I64, along->taps);
  Sym *first = count_padding ? sym_int(g, 0) : along->before;
  Sym *end = sym_add(g, sym_add(g, along->before, along->size),
                     count_padding ? along->after : sym_int(g, 0));
  Sym *reach = window_reach(g, along, outputs);
  if (sym_is(first, 0) && !guard_less(g, end, reach)) return taps;
  Node *start = ir_with(g, OP_MUL, ir_iota(g, I64, outputs), (double)along->stride), *below[2];
  for (int i = 0; i < 2; i++) {
    Node *distance =
        ir_sub(g, ir_sym(g, I64, sym_plus(g, i ? end : first, along->dilation - 1)), start);
    Node *steps = ir_with(g, OP_DIV, ir_with(g, OP_MAX, distance, 0), (double)along->dilation);
    below[i] = ir_binary(g, OP_MIN, steps, taps);
  }
  return ir_with(g, OP_MAX, ir_sub(g, below[1], below[0]), 1);
}

Node *average_pool(Graph *g, Node *x, const Window *window, bool count_padding) {
  Pool pool = pool_over(g, x, window);
  Node *sum = pool_reduce(g, OP_ADD, ir_widen(g, x), &pool), *count = ir_float(g, sum->dtype, 1);
  for (int i = 0; i < pool.axes; i++) {
    Node *taps = counted_taps(g, &pool.along[i], pool.outputs[i], count_padding);
    if (ir_rank(count)) count = ir_unsqueeze(g, count, -1);
    count = ir_mul(g, count, ir_cast(g, taps, sum->dtype));
  }
  return ir_cast(g, ir_div(g, sum, count), x->dtype);
}

Node *global_average_pool(Graph *g, Node *x) {
  return ir_mean(g, x, axes_from(2, 2 + spatial_axes(g, x)));
}
