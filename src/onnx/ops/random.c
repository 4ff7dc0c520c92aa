// Random tensors.
#include <math.h>

#include "onnx/registry.h"

typedef struct {
  bool given;
  int64_t value;
} Seed;

static Seed attr_seed(Lowering *l) {
  const OnnxAttr *seed = attr_find(l, "seed", ATTR_FLOAT);
  return (Seed){seed, seed ? scalar_of_double(seed->floats[0]) : 0};
}

// In [0, 1), from the 24 bits that start at `shift`.
static Node *fraction(Graph *g, Node *bits, int shift) {
  Node *field = ir_with(g, OP_AND, ir_with(g, OP_SHR, bits, shift), (1 << 24) - 1);
  return ir_with(g, OP_MUL, ir_cast(g, field, F32), 0x1p-24);
}

// By the Box-Muller transform.
static Node *standard_normal(Graph *g, Shape shape, Seed seed) {
  Node *bits = ir_random(g, shape, seed.given ? &seed.value : NULL);
  Node *logarithm = ir_unary(g, OP_LOG1P, ir_unary(g, OP_NEG, fraction(g, bits, 40)));
  Node *radius = ir_unary(g, OP_SQRT, ir_with(g, OP_MUL, logarithm, -2));
  return ir_mul(g, radius,
                ir_unary(g, OP_COS, ir_with(g, OP_MUL, fraction(g, bits, 16), 2 * M_PI)));
}

static void lower_random_normal(Lowering *l) {
  double mean = attr_float(l, "mean", 0), scale = attr_float(l, "scale", 1);
  Ints dims = attr_ints(l, "shape");
  Seed seed = attr_seed(l);
  attr_ignore(l, "dtype");  // it is the output's type
  claim(l);
  Graph *g = l->g;
  Node *normal = standard_normal(g, shape_of_ints(g, dims.items, dims.count), seed);
  normal = ir_cast(g, normal, dtype_accumulator(output_type(l, 0)));
  output(
      l, 0,
      ir_cast(g, ir_with(g, OP_ADD, ir_with(g, OP_MUL, normal, scale), mean), output_type(l, 0)));
}

const OnnxOp random_ops[] = {
    {"", "RandomNormal", 1, OPSET_REVIEWED, 0, lower_random_normal},
    {0},
};
