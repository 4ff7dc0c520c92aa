// Matrix products.
#include <math.h>

#include "onnx/activations.h"
#include "onnx/numerics.h"
#include "onnx/registry.h"

static const WeightLayout linear_weight = {1, store_outputs_first, .stacks = true};

static Node *product(Lowering *l, Node *a, Node *b) {
  bool is_linear = input_is_constant(l, 1) && ir_rank(b) == 2;
  return is_linear ? ir_linear(l->g, a, ir_move_axis(l->g, b, 0, 1), NULL) : ir_matmul(l->g, a, b);
}

static void lower_matmul(Lowering *l) {
  claim(l);
  output(l, 0, product(l, input(l, 0), input(l, 1)));
}

// Integers are scaled as float64, unless the factor is one itself.
static Node *scaled(Graph *g, Node *x, double factor) {
  bool is_exact = dtype_is_float(x->dtype) || factor == trunc(factor);
  return ir_with(g, OP_MUL, is_exact ? x : ir_cast(g, x, F64), factor);
}

// The result may have a wider type. A float16 product could overflow before a small `alpha` brings
// it into range.
static Node *scaled_product(Lowering *l, Node *a, Node *b, double alpha) {
  DType dtype = a->dtype == F16 && fabs(alpha) < 1 ? F32 : a->dtype;
  return scaled(l->g, product(l, ir_cast(l->g, a, dtype), ir_cast(l->g, b, dtype)), alpha);
}

// As in ONNX Runtime, the first input may be one row as a vector.
static Node *matrix(Lowering *l, int index, bool transposed) {
  Node *x = input(l, index);
  if (index == 0 && ir_rank(x) == 1) x = ir_unsqueeze(l->g, x, 0);
  if (ir_rank(x) != 2)
    ir_fail(l->g, "input %d has shape %s, not that of a matrix", index,
            shape_text(l->g, &x->shape));
  return ir_move_axis(l->g, x, 0, transposed);
}

// Claims a Gemm, and gives its result.
static Node *claim_gemm(Lowering *l) {
  double alpha = attr_float(l, "alpha", 1), beta = attr_float(l, "beta", 1);
  bool transpose_a = attr_int(l, "transA", 0), transpose_b = attr_int(l, "transB", 0);
  attr_ignore(l, "broadcast");  // before opset 7, it permits what later ones always do
  claim(l);
  Graph *g = l->g;
  Node *a = matrix(l, 0, transpose_a), *y = scaled_product(l, a, matrix(l, 1, transpose_b), alpha);
  if (has_input(l, 2) && beta != 0) {
    Node *bias = ir_broadcast(g, scaled(g, ir_cast(g, input(l, 2), y->dtype), beta), y->shape);
    y = ir_add(g, ir_cast(g, y, bias->dtype), bias);
  }
  return ir_cast(g, y, a->dtype);
}

static void lower_gemm(Lowering *l) { output(l, 0, claim_gemm(l)); }

static void lower_fused_gemm(Lowering *l) {
  const char *name = attr_string(l, "activation", "");
  const Activation *found = activation_find(name);
  if (!found && *name) decline(l, "attribute activation is \"%s\"", name);
  Activation activation = found ? *found : (Activation){0};
  activation.alpha = attr_float(l, "activation_alpha", activation.alpha);
  activation.beta = attr_float(l, "activation_beta", activation.beta);
  activation.beta = attr_float(l, "activation_gamma", activation.beta);
  Node *y = claim_gemm(l);
  output(l, 0, found ? activation_apply(l->g, &activation, y) : y);
}

// With `batch_transposed`, the first axis is the matrix's rows. Vectors are not transposed.
static Node *arranged(Graph *g, Node *x, bool batch_transposed, bool transposed) {
  if (ir_rank(x) < 2) return x;
  if (batch_transposed) x = ir_move_axis(g, x, 0, -2);
  return transposed ? ir_move_axis(g, x, -1, -2) : x;
}

static void lower_fused_matmul(Lowering *l) {
  double alpha = attr_float(l, "alpha", 1);
  bool transpose_a = attr_int(l, "transA", 0), batch_a = attr_int(l, "transBatchA", 0);
  bool transpose_b = attr_int(l, "transB", 0), batch_b = attr_int(l, "transBatchB", 0);
  claim(l);
  Node *a = arranged(l->g, input(l, 0), batch_a, transpose_a);
  Node *b = arranged(l->g, input(l, 1), batch_b, transpose_b);
  output(l, 0, ir_cast(l->g, scaled_product(l, a, b, alpha), a->dtype));
}

static void lower_distances(Lowering *l) {
  bool takes_root = attr_choice(l, "metric", (const char *[]){"sqeuclidean", "euclidean", NULL});
  claim(l);
  Node *a = matrix(l, 0, false), *squares = squared_distances(l->g, a, matrix(l, 1, false));
  output(l, 0, takes_root ? ir_unary(l->g, OP_SQRT, squares) : squares);
}

const OnnxOp matmul_ops[] = {
    {"", "MatMul", 1, OPSET_REVIEWED, 2, lower_matmul, .weight = &linear_weight},
    {"", "Gemm", 1, OPSET_REVIEWED, 3, lower_gemm, .weight = &linear_weight},
    {MICROSOFT, "FusedGemm", 1, 1, 3, lower_fused_gemm, .weight = &linear_weight},
    {MICROSOFT, "FusedMatMul", 1, 1, 2, lower_fused_matmul, .weight = &linear_weight},
    {MICROSOFT, "TransposeMatMul", 1, 1, 2, lower_fused_matmul, .weight = &linear_weight},
    {MICROSOFT, "CDist", 1, 1, 2, lower_distances},
    {0},
};
