// Normalisations. Statistics are kept in float32 at least.
#include <inttypes.h>

#include "onnx/convolution.h"
#include "onnx/numerics.h"

// The type of the statistics, at least; they are never narrower than the widened input.
static DType stash_type(Lowering *l) {
  int64_t type = attr_int(l, "stash_type", F32);
  return type == F64 ? F64 : F32;
}

static Node *stashed(Graph *g, Node *x, DType stash) {
  return stash == F64 ? ir_cast(g, x, F64) : x;
}

// ---- Over the last axes

// `operand`, which broadcasts to `x`, with the axes from `axis` on as one. NULL stays NULL.
static Node *row_operand(Graph *g, Node *operand, const Node *x, int axis) {
  if (!operand) return NULL;
  int rank = ir_rank(x);
  ir_broadcast(g, operand, x->shape);
  operand = ir_with_rank(g, operand, rank);
  Shape shape = x->shape;
  for (int i = 0; i < axis; i++) shape.dim[i] = operand->shape.dim[i];
  bool is_vector = sym_is(shape_product(g, &shape, 0, axis), 1);
  return ir_flatten(g, ir_broadcast(g, operand, shape), is_vector ? 0 : axis, rank);
}

enum { ROOT_MEAN_SQUARE, CENTERED };

static void lower_layer_norm(Lowering *l) {
  int64_t axis = attr_int(l, "axis", -1);
  double epsilon = attr_float(l, "epsilon", 1e-5F);
  DType stash = stash_type(l);
  claim(l);
  Graph *g = l->g;
  bool centered = l->variant == CENTERED;
  Node *x = stashed(g, input(l, 0), stash), *scale = input(l, 1);
  int rank = ir_rank(x), at = ir_axis(g, axis, rank);
  if (scale->dtype != x->dtype) x = ir_widen(g, x);
  Node *y = ir_norm(g, ir_flatten(g, x, at, rank), row_operand(g, scale, x, at),
                    row_operand(g, optional_input(l, 2), x, at), epsilon, centered);
  if (has_output(l, 0)) output(l, 0, ir_cast(g, ir_reshape(g, y, x->shape), output_type(l, 0)));
  if (output_count(l) < 2) return;
  x = ir_widen(g, x);
  if (centered) {
    Node *mean = ir_mean(g, x, axes_from(at, rank));
    if (has_output(l, 1)) output(l, 1, ir_cast(g, mean, output_type(l, 1)));
    x = ir_sub(g, x, mean);
  }
  int last = 1 + centered;
  Node *inverse = inverse_deviation(g, mean_square(g, x, axes_from(at, rank)), epsilon);
  if (has_output(l, last)) output(l, last, ir_cast(g, inverse, output_type(l, last)));
}

// ---- Over groups of channels

// Normalises `x` [batch, channels, ..] in `groups` groups of channels, and leaves it wide.
static Node *normalize_groups(Graph *g, Node *x, Sym *groups, double epsilon) {
  Sym *channels = ir_dim(g, x, 1);
  x = ir_widen(g, x);
  if (shape_is_empty(&x->shape)) return x;
  if (!guard_is(g, sym_mod(g, channels, groups), 0))
    ir_fail(g, "%" PRId64 " channels do not make %" PRId64 " groups", channels->value,
            groups->value);
  Sym *length =
      sym_mul(g, sym_div(g, channels, groups), shape_product(g, &x->shape, 2, ir_rank(x)));
  Node *rows = ir_reshape(g, x, SHAPE(ir_dim(g, x, 0), groups, length));
  return ir_reshape(g, ir_norm(g, rows, NULL, NULL, epsilon, true), x->shape);
}

static Node *scale_channels(Graph *g, Node *x, Node *scale, Node *shift) {
  return ir_add(g, ir_mul(g, x, per_channel(g, ir_cast(g, scale, x->dtype), x)),
                per_channel(g, ir_cast(g, shift, x->dtype), x));
}

static int64_t positive_attribute(Lowering *l, const char *name) {
  int64_t groups = attr_int(l, name, 0);
  if (groups < 1 || groups > MAX_DIMENSION) decline(l, "attribute %s is %" PRId64, name, groups);
  return groups;
}

static void lower_instance_norm(Lowering *l) {
  double epsilon = attr_float(l, "epsilon", 1e-5F);
  attr_ignore(l, "consumed_inputs");
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *y = normalize_groups(g, x, ir_dim(g, x, 1), epsilon);
  output(l, 0, ir_cast(g, scale_channels(g, y, input(l, 1), input(l, 2)), x->dtype));
}

// Before opset 21 the scale and the bias have one element for each group.
static void lower_group_normalization(Lowering *l) {
  int64_t count = positive_attribute(l, "num_groups");
  double epsilon = attr_float(l, "epsilon", 1e-5F);
  DType stash = stash_type(l);
  claim(l);
  Graph *g = l->g;
  Sym *groups = sym_int(g, count);
  Node *x = input(l, 0), *y = normalize_groups(g, stashed(g, x, stash), groups, epsilon);
  Node *operands[] = {input(l, 1), input(l, 2)};
  for (int i = 0; l->version < 21 && i < 2; i++) {
    Shape shape = SHAPE(groups, sym_div(g, ir_dim(g, x, 1), groups));
    operands[i] = ir_flatten(g, ir_broadcast(g, ir_unsqueeze(g, operands[i], -1), shape), 0, 2);
  }
  output(l, 0, ir_cast(g, scale_channels(g, y, operands[0], operands[1]), x->dtype));
}

// GroupNorm, and SkipGroupNorm, which first adds to its input.
static void lower_group_norm(Lowering *l) {
  int64_t groups = positive_attribute(l, "groups"), activation = attr_int(l, "activation", 0);
  double epsilon = attr_float(l, "epsilon", 1e-5F);
  int channels = attr_int(l, "channels_last", 1) ? -1 : 1;
  if (activation != 0 && activation != 1)
    decline(l, "attribute activation is %" PRId64, activation);
  claim(l);
  Graph *g = l->g;
  DType dtype = input(l, 0)->dtype;
  Node *x = ir_widen(g, ir_move_axis(g, input(l, 0), channels, 1));
  if (has_input(l, 3)) {
    Node *skip = ir_widen(g, ir_move_axis(g, input(l, 3), channels, 1));
    while (ir_rank(skip) < ir_rank(x)) skip = ir_unsqueeze(g, skip, -1);
    x = ir_add(g, x, ir_broadcast(g, skip, x->shape));
    if (has_input(l, 4)) x = ir_add(g, x, per_channel(g, ir_widen(g, input(l, 4)), x));
    output(l, 1, ir_move_axis(g, ir_cast(g, x, dtype), 1, channels));
  }
  Node *y = scale_channels(g, normalize_groups(g, x, sym_int(g, groups), epsilon), input(l, 1),
                           input(l, 2));
  if (activation) y = ir_mul(g, y, ir_unary(g, OP_SIGMOID, y));
  output(l, 0, ir_move_axis(g, ir_cast(g, y, dtype), 1, channels));
}

// ---- Over the batch

// Input `index` in the type of `x`, to broadcast against it.
static Node *batch_operand(Lowering *l, int index, const Node *x, bool spatial) {
  Node *operand = ir_cast(l->g, input(l, index), x->dtype);
  if (spatial) return per_channel(l->g, operand, x);
  Shape sample = {0};
  shape_extend(l->g, &sample, &x->shape, 1, ir_rank(x));
  return ir_reshape(l->g, operand, sample);
}

// An output that is shaped as the running mean.
static void output_statistic(Lowering *l, int index, Node *value) {
  if (has_output(l, index))
    output(l, index,
           ir_cast(l->g, ir_reshape(l->g, value, input(l, 3)->shape), output_type(l, index)));
}

static void lower_batch_norm(Lowering *l) {
  double epsilon = attr_float(l, "epsilon", 1e-5F), momentum = attr_float(l, "momentum", 0.9F);
  bool spatial = attr_int(l, "spatial", 1);
  bool trains = l->version >= 14  ? attr_int(l, "training_mode", 0)
                : l->version >= 7 ? output_count(l) > 1
                                  : !attr_int(l, "is_test", 0);
  attr_ignore(l, "consumed_inputs");
  for (int i = 1; !trains && i < output_count(l); i++)
    if (has_output(l, i)) decline(l, "output %d exists only in training", i);
  claim(l);
  Graph *g = l->g;
  Node *given = input(l, 0),
       *x = ir_widen(g, ir_rank(given) == 1 ? ir_unsqueeze(g, given, 1) : given);
  Node *mean = batch_operand(l, 3, x, spatial), *variance = batch_operand(l, 4, x, spatial);
  if (trains) {
    uint32_t axes = spatial ? axes_from(0, ir_rank(x)) & ~axis_bit(1) : axis_bit(0);
    Node *running[] = {mean, variance};
    mean = ir_mean(g, x, axes);
    variance = mean_square(g, ir_sub(g, x, mean), axes);
    for (int i = 0; i < 2; i++)
      output_statistic(l, 1 + i,
                       ir_add(g, ir_with(g, OP_MUL, running[i], momentum),
                              ir_with(g, OP_MUL, i ? variance : mean, 1 - momentum)));
  }
  Node *inverse = inverse_deviation(g, variance, epsilon);
  output_statistic(l, 3, mean);
  output_statistic(l, 4, inverse);  // what ONNX Runtime saves in place of the variance
  Node *scale = ir_mul(g, inverse, batch_operand(l, 1, x, spatial));
  Node *shift = batch_operand(l, 2, x, spatial);
  // In inference both factors are constants, which leaves one multiplication and one addition.
  Node *y = trains ? ir_add(g, ir_mul(g, ir_sub(g, x, mean), scale), shift)
                   : ir_add(g, ir_mul(g, x, scale), ir_sub(g, shift, ir_mul(g, mean, scale)));
  output(l, 0, ir_reshape(g, ir_cast(g, y, given->dtype), given->shape));
}

// ---- Others

static void lower_mean_variance_norm(Lowering *l) {
  Ints named = attr_ints(l, "axes");
  bool across_channels = attr_int(l, "across_channels", 0);
  bool divides = attr_int(l, "normalize_variance", 1);
  claim(l);
  Graph *g = l->g;
  Node *x = ir_widen(g, input(l, 0));
  uint32_t axes = axes_from(0, ir_rank(x));
  if (l->version < 9 && !across_channels) axes &= ~axis_bit(1);
  if (named.count) axes = axes_set(g, named, ir_rank(x));
  x = ir_sub(g, x, ir_mean(g, x, axes));
  if (divides)
    x = ir_div(g, x, ir_with(g, OP_ADD, ir_unary(g, OP_SQRT, mean_square(g, x, axes)), 1e-9));
  output(l, 0, ir_cast(g, x, input(l, 0)->dtype));
}

static void lower_lp_norm(Lowering *l) {
  int64_t axis = attr_int(l, "axis", -1), p = attr_int(l, "p", 2);
  if (p != 1 && p != 2) decline(l, "attribute p is %" PRId64, p);
  claim(l);
  Graph *g = l->g;
  Node *x = ir_widen(g, input(l, 0));
  Node *norm = ir_reduce(g, OP_ADD, p == 1 ? ir_unary(g, OP_ABS, x) : ir_mul(g, x, x),
                         axis_bit(ir_axis(g, axis, ir_rank(x))));
  if (p == 2) norm = ir_unary(g, OP_SQRT, norm);
  Node *y = ir_select(g, ir_with(g, OP_EQ, norm, 0), ir_int(g, x->dtype, 0), ir_div(g, x, norm));
  output(l, 0, ir_cast(g, y, input(l, 0)->dtype));
}

static void lower_lrn(Lowering *l) {
  double alpha = attr_float(l, "alpha", 1e-4F), beta = attr_float(l, "beta", 0.75);
  double bias = attr_float(l, "bias", 1);
  int64_t size = positive_attribute(l, "size");
  claim(l);
  Graph *g = l->g;
  Node *x = ir_widen(g, input(l, 0));
  Sym *channels = ir_dim(g, x, 1), *one = sym_int(g, 1);
  Sym *before = sym_min(g, sym_int(g, (size - 1) / 2), channels),
      *after = sym_min(g, sym_int(g, size / 2), channels);
  Node *squares = ir_pad(g, ir_mul(g, x, x), 1, before, after, NULL);
  squares =
      ir_windows(g, squares, 1, channels, sym_plus(g, sym_add(g, before, after), 1), one, one);
  Node *sum = ir_squeeze(g, ir_reduce(g, OP_ADD, squares, axis_bit(2)), axis_bit(2));
  Node *base = ir_with(g, OP_ADD, ir_with(g, OP_MUL, sum, alpha / (double)size), bias);
  output(l, 0, ir_cast(g, ir_mul(g, x, ir_with(g, OP_POW, base, -beta)), input(l, 0)->dtype));
}

const OnnxOp norm_ops[] = {
    {"", "InstanceNormalization", 1, OPSET_REVIEWED, 3, lower_instance_norm},
    {"", "GroupNormalization", 18, OPSET_REVIEWED, 3, lower_group_normalization},
    {MICROSOFT, "GroupNorm", 1, 1, 3, lower_group_norm},
    {MICROSOFT, "SkipGroupNorm", 1, 1, 5, lower_group_norm},
    {"", "BatchNormalization", 1, OPSET_REVIEWED, 5, lower_batch_norm},
    {"", "MeanVarianceNormalization", 1, OPSET_REVIEWED, 1, lower_mean_variance_norm},
    {"", "LpNormalization", 1, OPSET_REVIEWED, 1, lower_lp_norm},
    {"", "LRN", 1, OPSET_REVIEWED, 1, lower_lrn},
    {"", "LayerNormalization", 1, OPSET_REVIEWED, 3, lower_layer_norm, CENTERED},
    {"", "RMSNormalization", 23, OPSET_REVIEWED, 2, lower_layer_norm, ROOT_MEAN_SQUARE},
    {"", "SimplifiedLayerNormalization", 1, 1, 2, lower_layer_norm, ROOT_MEAN_SQUARE},
    {MICROSOFT, "SimplifiedLayerNormalization", 1, 1, 2, lower_layer_norm, ROOT_MEAN_SQUARE},
    {0},
};
