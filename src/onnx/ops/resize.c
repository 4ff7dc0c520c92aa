// Resize and Upsample, one axis at a time.
//
// Sizes and scales are scalars on the host, and coordinates are computed from them in each run, so
// one plan serves all sizes. The arithmetic is float32, in the order of ONNX Runtime's CPU
// provider: that decides which neighbour a coordinate near a tie takes.
#include <inttypes.h>
#include <math.h>

#include "ir/fold.h"
#include "onnx/registry.h"
#include "onnx/sampling.h"

typedef enum {
  HALF_PIXEL,
  HALF_PIXEL_SYMMETRIC,
  PYTORCH_HALF_PIXEL,
  ALIGN_CORNERS,
  ASYMMETRIC,
  TF_HALF_PIXEL,
  CROP
} Transform;

// BY_DIRECTION is the rule before opset 11: down when enlarging, up when shrinking.
typedef enum { HALF_DOWN, HALF_UP, DOWN, UP, BY_DIRECTION } Rounding;
typedef enum { STRETCH, NOT_LARGER, NOT_SMALLER } Aspect;

// From this size on, float32 cannot hold a coordinate and its half.
enum { FLOAT_COORDINATES = 1 << 23 };
// A coordinate this close to a half is one, but for the rounding of the scale.
#define TIE_WIDTH 1e-6

typedef struct {
  Filter filter;
  Transform transform;
  Rounding rounding;
  Aspect aspect;
  bool antialias, exclude_outside;
  double extrapolation;
} Settings;

typedef struct {
  int axis;
  Sym *from, *to;
  Node *scale;        // float32; NULL stands for to / from
  Node *start, *end;  // of the region of CROP
} Axis;

static Sym *host_sym(Graph *g, Node *scalar) {
  return host_elements(g, ir_cast(g, scalar, I64))[0];
}

static bool holds(Graph *g, Op op, Node *scalar, double number) {
  return guard(g, host_sym(g, ir_with(g, op, scalar, number)));
}

static Node *element(Graph *g, Node *vector, int index) {
  return ir_host(g, vector->dtype, SCALAR_SHAPE, host_elements(g, vector) + index);
}

static Node *scale_of(Graph *g, const Axis *a, DType type) {
  if (a->scale) return ir_cast(g, a->scale, type);
  return ir_div(g, ir_sym(g, type, a->to), ir_sym(g, type, a->from));
}

static bool shrinks(Graph *g, const Axis *a) {
  return a->scale ? holds(g, OP_LT, a->scale, 1) : guard_less(g, a->to, a->from);
}

static bool is_unchanged(Graph *g, const Settings *s, const Axis *a) {
  if (s->transform == CROP && !(holds(g, OP_EQ, a->start, 0) && holds(g, OP_EQ, a->end, 1)))
    return false;
  return a->scale ? holds(g, OP_EQ, a->scale, 1) : guard_equal(g, a->from, a->to);
}

// ---- Coordinates

static Node *crop_coordinates(Graph *g, const Axis *a, DType type) {
  Node *start = ir_cast(g, a->start, type), *end = ir_cast(g, a->end, type);
  Node *last = ir_sym(g, type, sym_plus(g, a->from, -1));
  if (guard_is(g, a->to, 1))
    return ir_unsqueeze(g, ir_mul(g, ir_with(g, OP_MUL, ir_add(g, start, end), 0.5), last), 0);
  Node *moved = ir_mul(g, ir_mul(g, ir_iota(g, type, a->to), ir_sub(g, end, start)), last);
  return ir_add(g, ir_mul(g, start, last),
                ir_div(g, moved, ir_sym(g, type, sym_plus(g, a->to, -1))));
}

// Where each output lies in the input.
static Node *coordinates(Graph *g, const Settings *s, const Axis *a, DType type) {
  if (guard_less(g, sym_int(g, FLOAT_COORDINATES), sym_max(g, a->from, a->to))) type = F64;
  if (s->transform == CROP) return clamp_finite(g, crop_coordinates(g, a, type));
  if (s->transform == PYTORCH_HALF_PIXEL && guard_is(g, a->to, 1)) return ir_iota(g, type, a->to);
  Node *x = ir_iota(g, type, a->to), *scale = scale_of(g, a, type);
  Node *center = ir_div(g, ir_with(g, OP_ADD, x, 0.5), scale);
  switch (s->transform) {
    case ASYMMETRIC: return ir_div(g, x, scale);
    case TF_HALF_PIXEL: return center;
    case ALIGN_CORNERS:
      return ir_div(g, ir_mul(g, x, ir_sym(g, type, sym_plus(g, a->from, -1))),
                    ir_sym(g, type, sym_max(g, sym_plus(g, a->to, -1), sym_int(g, 1))));
    case HALF_PIXEL_SYMMETRIC: {
      if (!a->scale) return ir_with(g, OP_SUB, center, 0.5);
      Node *from = ir_sym(g, type, a->from);
      Node *covered = ir_div(g, ir_sym(g, type, a->to), ir_mul(g, scale, from));
      Node *margin = ir_mul(g, ir_with(g, OP_DIV, from, 2), ir_sub(g, ir_int(g, type, 1), covered));
      return ir_with(g, OP_SUB, ir_add(g, margin, center), 0.5);
    }
    default: return ir_with(g, OP_SUB, center, 0.5);
  }
}

// A vector, shaped to broadcast along `axis` of `x`.
static Node *along(Graph *g, Node *vector, int axis, const Node *x) {
  for (int i = axis + 1; ir_rank(vector) && i < ir_rank(x); i++)
    vector = ir_unsqueeze(g, vector, -1);
  return vector;
}

// ---- One axis

// How often each element repeats, if that is all that happens in every run; otherwise NULL.
static Sym *repeats(Graph *g, const Settings *s, const Axis *a) {
  bool floors = s->rounding == DOWN || s->rounding == BY_DIRECTION;
  bool fits = s->transform <= PYTORCH_HALF_PIXEL
                  ? s->rounding <= HALF_UP
                  : floors && (s->transform == ASYMMETRIC || s->transform == TF_HALF_PIXEL);
  return fits && !a->scale ? sym_exact_div(g, a->to, a->from) : NULL;
}

static Node *resize_nearest(Graph *g, const Settings *s, const Axis *a, Node *x) {
  Sym *times = repeats(g, s, a);
  if (times) {
    x = ir_unsqueeze(g, x, a->axis + 1);
    Shape shape = x->shape;
    shape.dim[a->axis + 1] = times;
    return ir_flatten(g, ir_broadcast(g, x, shape), a->axis, a->axis + 2);
  }
  Rounding rounding = s->rounding != BY_DIRECTION ? s->rounding : shrinks(g, a) ? UP : DOWN;
  Node *place = coordinates(g, s, a, F32), *whole = ir_unary(g, OP_FLOOR, place);
  Node *index = ir_cast(g, whole, I64);
  if (rounding != DOWN) {
    Node *past = ir_sub(g, place, whole);
    double tie = rounding == HALF_UP ? 0.5 - TIE_WIDTH : 0.5 + TIE_WIDTH;
    Node *up = ir_binary(g, OP_LT, ir_float(g, past->dtype, rounding == UP ? 0 : tie), past);
    index = ir_add(g, index, ir_cast(g, up, I64));
  }
  return ir_gather(g, x, clamp_index(g, index, a->from), a->axis);
}

// Two or four taps for each output, in `type`. Data that is not a float is summed as differences
// from one tap, so that an even area keeps its value when the sum is truncated.
static Node *resize_smooth(Graph *g, const Settings *s, const Axis *a, Node *x, DType type,
                           bool is_float) {
  Filter filter = s->filter;
  bool excludes = s->exclude_outside && filter.interpolation == SAMPLE_CUBIC;
  filter.outside = excludes ? OUTSIDE_ZERO : OUTSIDE_EDGE;
  Points points = {1, {a->from}, {coordinates(g, s, a, type)}, ir_int(g, I64, 0)};
  Taps taps = filter_taps(g, &filter, &points);
  taps.weight = ir_cast(g, taps.weight, type);
  if (excludes) {
    taps.weight = ir_select(g, taps.inside, taps.weight, ir_int(g, type, 0));
    taps.weight = ir_div(g, taps.weight, ir_reduce(g, OP_ADD, taps.weight, axis_bit(0)));
  }
  Node *y = NULL, *first = NULL;
  for (int i = 0; i < taps.count; i++) {
    Node *weight = along(g, tap_of(g, taps.weight, i), a->axis, x);
    Node *value = ir_cast(g, ir_gather(g, x, tap_of(g, taps.index, i), a->axis), type);
    if (!is_float && !first) {
      y = first = value;
      continue;
    }
    Node *part = ir_mul(g, first ? ir_sub(g, value, first) : value, weight);
    y = y ? ir_add(g, y, part) : part;
  }
  return y;
}

// Shrinks with the filter stretched by 1 / scale.
static Node *resize_antialiased(Graph *g, const Settings *s, const Axis *a, Node *x, DType type) {
  Node *place = ir_unsqueeze(g, coordinates(g, s, a, type), 1);
  Node *scale = scale_of(g, a, place->dtype);
  Node *support = ir_float(g, scale->dtype, s->filter.interpolation == SAMPLE_CUBIC ? 2 : 1);
  Sym *reach = host_sym(g, ir_unary(g, OP_CEIL, ir_div(g, support, scale)));
  Node *offsets =
      ir_sub(g, ir_iota(g, I64, sym_times(g, reach, 2)), ir_sym(g, I64, sym_plus(g, reach, -1)));
  Node *index = ir_add(g, ir_cast(g, ir_unary(g, OP_FLOOR, place), I64), offsets);
  Node *distance = ir_mul(g, ir_sub(g, ir_cast(g, index, place->dtype), place), scale);
  Node *weights = ir_cast(g, filter_weight(g, &s->filter, distance), type);
  if (s->exclude_outside)
    weights = ir_select(g, index_is_inside(g, index, a->from), weights, ir_int(g, type, 0));
  weights = ir_div(g, weights, ir_reduce(g, OP_ADD, weights, axis_bit(1)));
  Node *values = ir_cast(g, ir_gather(g, x, clamp_index(g, index, a->from), a->axis), type);
  uint32_t taps = axis_bit(a->axis + 1);
  return ir_squeeze(g, ir_reduce(g, OP_ADD, ir_mul(g, values, along(g, weights, a->axis, x)), taps),
                    taps);
}

static Node *resize_axis(Graph *g, const Settings *s, const Axis *a, Node *x, DType data) {
  if (s->filter.interpolation == SAMPLE_NEAREST) return resize_nearest(g, s, a, x);
  if (s->antialias && shrinks(g, a)) return resize_antialiased(g, s, a, x, sampling_type(data));
  return resize_smooth(g, s, a, x, sampling_type(data), dtype_is_float(data));
}

static Node *extrapolate(Graph *g, const Settings *s, const Axis *a, Node *y) {
  Node *place = coordinates(g, s, a, y->dtype == F64 ? F64 : F32);
  Node *last = ir_sym(g, place->dtype, sym_plus(g, a->from, -1));
  Node *inside = lies_between(g, place, ir_int(g, place->dtype, 0), last);
  Node *value =
      from_sampling_type(g, ir_float(g, sampling_type(y->dtype), s->extrapolation), y->dtype);
  return ir_select(g, along(g, inside, a->axis, y), y, value);
}

// ---- All axes

static Node *resize(Graph *g, const Settings *s, const Axis *axes, int count, Node *x) {
  DType data = x->dtype;
  Shape shape = x->shape;
  for (int i = 0; i < count; i++) shape.dim[axes[i].axis] = axes[i].to;
  Node *blank = ir_full(g, data, shape, 0);  // which checks the sizes
  if (shape_is_empty(&blank->shape)) return blank;
  if (shape_is_empty(&x->shape))
    ir_fail(g, "cannot resize the empty %s to %s", shape_text(g, &x->shape), shape_text(g, &shape));
  // Axes that shrink go first, so that nothing on the way is larger than both ends.
  const Axis *order[MAX_RANK];
  int changed = 0;
  for (int i = 0; i < count; i++)
    if (shrinks(g, &axes[i])) order[changed++] = &axes[i];
  for (int i = count - 1; i >= 0; i--)
    if (!shrinks(g, &axes[i]) && !is_unchanged(g, s, &axes[i])) order[changed++] = &axes[i];
  for (int i = 0; i < changed; i++) x = resize_axis(g, s, order[i], x, data);
  // As on the CPU provider, plain linear interpolation truncates integers.
  if (!dtype_is_float(data) && (s->antialias || s->filter.interpolation == SAMPLE_CUBIC))
    x = ir_unary(g, OP_ROUND, x);
  x = from_sampling_type(g, x, data);
  for (int i = 0; s->transform == CROP && i < changed; i++) x = extrapolate(g, s, order[i], x);
  return x;
}

// Sets the scale, and the size that it gives: rounded down, after adding `bias`.
static void set_scale(Graph *g, Axis *a, Node *scale, double bias) {
  Node *size = ir_with(g, OP_ADD, ir_mul(g, scale, ir_sym(g, F32, a->from)), bias);
  if (!holds(g, OP_LT, size, MAX_DIMENSION))
    ir_refuse(g, "the scale of axis %d gives no size below the limit of 2^31", a->axis);
  double number;
  if (ir_as_number(scale, &number) && number == floor(number) && number <= MAX_DIMENSION) {
    a->to = sym_times(g, a->from, (int64_t)number);
  } else if (holds(g, OP_EQ, scale, 1)) {
    a->to = a->from;
  } else {
    a->to = host_sym(g, size);
    a->scale = scale;
  }
}

static void require_entries(Graph *g, const char *name, const Node *x, int count) {
  if (shape_count_now(&x->shape) != count)
    ir_fail(g, "%s has shape %s in place of [%d]", name, shape_text(g, &x->shape), count);
}

static void set_scales(Graph *g, Axis *axes, int count, Node *scales) {
  require_entries(g, "scales", scales, count);
  for (int i = 0; i < count; i++) {
    Node *scale = element(g, scales, i);
    if (holds(g, OP_LE, scale, 0)) ir_fail(g, "the scale of axis %d is not positive", axes[i].axis);
    set_scale(g, &axes[i], scale, 0);
  }
}

static void set_sizes(Graph *g, Axis *axes, int count, Node *sizes, Aspect aspect) {
  require_entries(g, "sizes", sizes, count);
  Node *common = NULL;
  for (int i = 0; i < count; i++) {
    axes[i].to = host_sym(g, element(g, sizes, i));
    if (guard_negative(g, axes[i].to)) ir_fail(g, "sizes holds %" PRId64, axes[i].to->value);
    if (aspect == STRETCH || guard_is(g, axes[i].from, 0)) continue;
    Node *scale = scale_of(g, &axes[i], F32);
    common = common ? ir_binary(g, aspect == NOT_LARGER ? OP_MIN : OP_MAX, common, scale) : scale;
  }
  for (int i = 0; common && i < count; i++) set_scale(g, &axes[i], common, 0.5);
}

// Fills `out_axes` with those in `named`, or with all, and gives their number.
static int select_axes(Graph *g, const Node *x, Ints named, Axis *out_axes) {
  axes_set(g, named, ir_rank(x));
  int count = named.count ? named.count : ir_rank(x);
  for (int i = 0; i < count; i++) {
    int axis = named.count ? ir_axis(g, named.items[i], ir_rank(x)) : i;
    out_axes[i] = (Axis){.axis = axis,
                         .from = ir_dim(g, x, axis),
                         .start = ir_float(g, F32, 0),
                         .end = ir_float(g, F32, 1)};
  }
  return count;
}

// An input on the host, or NULL if it is left out or empty.
static Node *setting_input(Lowering *l, int index) {
  Node *x = optional_input(l, index);
  return x && !shape_is_empty(&x->shape) ? read_node(l, x) : NULL;
}

static Settings resize_attributes(Lowering *l) {
  static const char *const modes[] = {"nearest", "linear", "cubic", NULL};
  static const char *const transforms[] = {
      "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
      "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize", NULL};
  static const char *const roundings[] = {"round_prefer_floor", "round_prefer_ceil", "floor",
                                          "ceil", NULL};
  static const char *const aspects[] = {"stretch", "not_larger", "not_smaller", NULL};
  return (Settings){.filter = {.interpolation = attr_choice(l, "mode", modes),
                               .cubic_slope = attr_float(l, "cubic_coeff_a", -0.75)},
                    .transform = attr_choice(l, "coordinate_transformation_mode", transforms),
                    .rounding = attr_choice(l, "nearest_mode", roundings),
                    .aspect = attr_choice(l, "keep_aspect_ratio_policy", aspects),
                    .antialias = attr_int(l, "antialias", 0),
                    .exclude_outside = attr_int(l, "exclude_outside", 0),
                    .extrapolation = attr_float(l, "extrapolation_value", 0)};
}

static void lower_resize(Lowering *l) {
  Settings settings = resize_attributes(l);
  Ints named = attr_ints(l, "axes");
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *region = settings.transform == CROP ? setting_input(l, 1) : NULL;
  Node *scales = setting_input(l, 2), *sizes = setting_input(l, 3);
  Axis axes[MAX_RANK] = {0};
  int count = select_axes(g, x, named, axes);
  if (scales && sizes) ir_fail(g, "both scales and sizes are given");
  if (count && !scales && !sizes) ir_fail(g, "neither scales nor sizes is given");
  if (scales) set_scales(g, axes, count, scales);
  if (sizes) set_sizes(g, axes, count, sizes, settings.aspect);
  if (region) require_entries(g, "roi", region, 2 * count);
  for (int i = 0; region && i < count; i++) {
    axes[i].start = element(g, region, i);
    axes[i].end = element(g, region, count + i);
  }
  output(l, 0, resize(g, &settings, axes, count, x));
}

// Also Resize at opset 10.
static void lower_upsample(Lowering *l) {
  static const char *const modes[] = {"nearest", "linear", "bilinear", NULL};
  Settings settings = {
      .filter = {.interpolation = attr_choice(l, "mode", modes) ? SAMPLE_LINEAR : SAMPLE_NEAREST},
      .transform = ASYMMETRIC,
      .rounding = BY_DIRECTION};
  const OnnxAttr *listed = attr_find(l, "scales", ATTR_FLOATS);
  float image[] = {1, 1, (float)attr_float(l, "height_scale", 1),
                   (float)attr_float(l, "width_scale", 1)};
  claim(l);
  Graph *g = l->g;
  Node *scales = l->version >= 9 ? read_node(l, input(l, 1))
                 : listed ? ir_table(g, F32, SHAPE(sym_int(g, listed->count)), listed->floats)
                          : ir_table(g, F32, SHAPE(sym_int(g, COUNT_OF(image))), image);
  Axis axes[MAX_RANK] = {0};
  int count = select_axes(g, input(l, 0), (Ints){0}, axes);
  set_scales(g, axes, count, scales);
  output(l, 0, resize(g, &settings, axes, count, input(l, 0)));
}

const OnnxOp resize_ops[] = {
    {"", "Resize", 11, OPSET_REVIEWED, 4, lower_resize},
    {"", "Resize", 10, 10, 2, lower_upsample},
    {"", "Upsample", 1, 10, 2, lower_upsample},
    {0},
};
