// Random tensors, and Dropout. A seed makes sessions repeat each other; the values are not those of
// any other provider.
#include <inttypes.h>
#include <math.h>

#include "onnx/numerics.h"
#include "onnx/registry.h"

typedef struct {
  bool given;
  int64_t value;
} Seed;

static Seed attr_seed(Lowering *l, AttrType type) {
  const OnnxAttr *seed = attr_find(l, "seed", type);
  if (!seed) return (Seed){0};
  return (Seed){true, type == ATTR_INT ? seed->ints[0] : scalar_of_double(seed->floats[0])};
}

static Node *draw(Graph *g, Shape shape, Seed seed, bool in_pairs) {
  return ir_random(g, shape, seed.given ? &seed.value : NULL, in_pairs);
}

// In [0, 1), from as many of the highest bits as a float32 or float64 holds.
static Node *fraction(Graph *g, Node *bits, DType dtype) {
  int count = dtype == F64 ? 53 : 24;
  Node *field = ir_cast(g, ir_with(g, OP_SHR, bits, 64 - count), dtype == F64 ? I64 : I32);
  return ir_with(g, OP_MUL, ir_cast(g, field, dtype), ldexp(1, -count));
}

static Node *standard_uniform(Graph *g, DType dtype, Shape shape, Seed seed) {
  return fraction(g, draw(g, shape, seed, false), dtype);
}

// By the Box-Muller transform: neighbours share a radius, and lie a quarter turn apart.
// One draw has the bits for both float32 fractions.
static Node *standard_normal(Graph *g, DType dtype, Shape shape, Seed seed) {
  Node *bits = draw(g, shape, seed, true);
  Node *more_bits = dtype == F64 ? draw(g, shape, seed, true) : ir_with(g, OP_SHL, bits, 24);
  Node *logarithm = ir_unary(g, OP_LOG, ir_sub(g, ir_float(g, dtype, 1), fraction(g, bits, dtype)));
  Node *radius = ir_unary(g, OP_SQRT, ir_with(g, OP_MUL, logarithm, -2));
  Node *places = ir_reshape(g, ir_iota(g, I64, ir_size(g, bits)), shape);
  Node *quarter = ir_with(g, OP_MUL, ir_cast(g, ir_with(g, OP_AND, places, 1), dtype), 0.25);
  Node *angle = ir_with(g, OP_MUL, ir_add(g, fraction(g, more_bits, dtype), quarter), 2 * M_PI);
  return ir_mul(g, radius, ir_unary(g, OP_COS, angle));
}

// Claims a generator, and gives its shape: that of its input, or else an attribute.
static Shape claim_generator(Lowering *l) {
  Ints dims = attr_ints(l, "shape");
  attr_ignore(l, "dtype");  // it is the output's type
  if (!dtype_is_float(output_type(l, 0))) decline(l, "the output is not a float");
  claim(l);
  return has_input(l, 0) ? input(l, 0)->shape : shape_of_ints(l->g, dims.items, dims.count);
}

static Node *stretch(Graph *g, Node *x, double scale, double shift, DType dtype) {
  return ir_cast(g, ir_with(g, OP_ADD, ir_with(g, OP_MUL, x, scale), shift), dtype);
}

static void lower_random_normal(Lowering *l) {
  double mean = attr_float(l, "mean", 0), scale = attr_float(l, "scale", 1);
  Seed seed = attr_seed(l, ATTR_FLOAT);
  Shape shape = claim_generator(l);
  DType dtype = output_type(l, 0);
  Node *normal = standard_normal(l->g, dtype_accumulator(dtype), shape, seed);
  output(l, 0, stretch(l->g, normal, scale, mean, dtype));
}

static void lower_random_uniform(Lowering *l) {
  double low = attr_float(l, "low", 0), high = attr_float(l, "high", 1);
  Seed seed = attr_seed(l, ATTR_FLOAT);
  Shape shape = claim_generator(l);
  Graph *g = l->g;
  DType dtype = output_type(l, 0);
  Node *uniform = standard_uniform(g, dtype_accumulator(dtype), shape, seed);
  Node *y = stretch(g, uniform, high - low, low, dtype);
  // Rounding may reach `high`, which the range leaves out.
  output(l, 0, ir_select(g, ir_with(g, OP_EQ, y, high), ir_float(g, dtype, low), y));
}

static void lower_bernoulli(Lowering *l) {
  Seed seed = attr_seed(l, ATTR_FLOAT);
  attr_ignore(l, "dtype");
  claim(l);
  Graph *g = l->g;
  Node *chance = ir_widen(g, input(l, 0));
  Node *uniform = standard_uniform(g, chance->dtype, chance->shape, seed);
  output(l, 0, ir_cast(g, ir_binary(g, OP_LT, uniform, chance), output_type(l, 0)));
}

static void lower_multinomial(Lowering *l) {
  int64_t samples = attr_int(l, "sample_size", 1);
  Seed seed = attr_seed(l, ATTR_FLOAT);
  attr_ignore(l, "dtype");
  claim(l);
  Graph *g = l->g;
  Node *logits = ir_widen(g, input(l, 0));
  if (ir_rank(logits) != 2 || guard_is(g, ir_dim(g, logits, 1), 0))
    ir_fail(g, "the input has shape %s, not [batch, classes]", shape_text(g, &logits->shape));
  if (samples < 0) ir_fail(g, "sample_size is %" PRId64, samples);
  Node *chances = ir_softmax(g, logits, 1);
  // A parallel sum rounds unevenly, which must not give room to a class that has no chance.
  Node *sums = ir_select(g, chances, ir_cumulate(g, OP_ADD, chances, 1, false, false), chances);
  Node *bounds = ir_cumulate(g, OP_MAX, sums, 1, false, false);
  Node *total = ir_slice(g, bounds, 1, sym_plus(g, ir_dim(g, bounds, 1), -1), sym_int(g, 1), 1);
  Shape shape = SHAPE(ir_dim(g, logits, 0), sym_int(g, samples));
  Node *targets = ir_mul(g, standard_uniform(g, logits->dtype, shape, seed), total);
  output(l, 0, ir_cast(g, first_above(g, bounds, targets), output_type(l, 0)));
}

static double read_ratio(Lowering *l, double fallback) {
  int count = 1;
  const double *ratio = has_input(l, 1) ? read_doubles(l, input(l, 1), &count) : &fallback;
  if (count != 1) ir_fail(l->g, "the ratio has %d elements in place of one", count);
  if (!(*ratio >= 0 && *ratio < 1)) ir_fail(l->g, "the ratio is %g, outside [0, 1)", *ratio);
  return *ratio;
}

static void lower_dropout(Lowering *l) {
  double ratio = attr_float(l, "ratio", 0.5);
  bool trains = !attr_int(l, "is_test", l->version >= 7);
  Seed seed = attr_seed(l, ATTR_INT);
  attr_ignore(l, "consumed_inputs");  // a hint of opset 1
  claim(l);
  Graph *g = l->g;
  if (has_input(l, 2)) trains = read_int(l, input(l, 2));
  ratio = trains ? read_ratio(l, ratio) : 0;
  Node *x = input(l, 0), *kept = ir_full(g, BOOL, x->shape, 1);
  if (ratio > 0) {
    Node *uniform = standard_uniform(g, F32, x->shape, seed);
    kept = ir_binary(g, OP_LE, ir_float(g, F32, ratio), uniform);
    Node *scaled = ir_cast(g, ir_with(g, OP_MUL, ir_widen(g, x), 1 / (1 - ratio)), x->dtype);
    x = ir_select(g, kept, scaled, ir_float(g, x->dtype, 0));
  }
  output(l, 0, x);
  if (has_output(l, 1)) output(l, 1, ir_cast(g, kept, output_type(l, 1)));
}

const OnnxOp random_ops[] = {
    {"", "RandomNormal", 1, OPSET_REVIEWED, 0, lower_random_normal},
    {"", "RandomNormalLike", 1, OPSET_REVIEWED, 1, lower_random_normal},
    {"", "RandomUniform", 1, OPSET_REVIEWED, 0, lower_random_uniform},
    {"", "RandomUniformLike", 1, OPSET_REVIEWED, 1, lower_random_uniform},
    {"", "Bernoulli", 15, OPSET_REVIEWED, 1, lower_bernoulli},
    {"", "Multinomial", 7, OPSET_REVIEWED, 1, lower_multinomial},
    {"", "Dropout", 1, OPSET_REVIEWED, 3, lower_dropout},
    {0},
};
