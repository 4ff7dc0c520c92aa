// Matrix products.
#include "onnx/registry.h"

// A weight is stored as [out, in], the layout of OP_LINEAR.
static bool outputs_first(const OnnxNode *node, int rank, int64_t *out_perm) {
  const OnnxAttr *transposed = onnx_attr(node, "transB");
  out_perm[0] = !(transposed && transposed->ints[0]);
  out_perm[1] = !out_perm[0];
  return rank == 2;
}

static const WeightLayout linear_weight = {1, outputs_first, .stacks = true};

static Node *product(Lowering *l, Node *a, Node *b) {
  bool is_linear = input_is_constant(l, 1) && ir_rank(b) == 2;
  return is_linear ? ir_linear(l->g, a, ir_move_axis(l->g, b, 0, 1), NULL) : ir_matmul(l->g, a, b);
}

static void lower_matmul(Lowering *l) {
  claim(l);
  output(l, 0, product(l, input(l, 0), input(l, 1)));
}

static Node *matrix(Lowering *l, int index, bool transposed) {
  Node *x = input(l, index);
  if (ir_rank(x) != 2)
    ir_fail(l->g, "input %d has shape %s, not that of a matrix", index,
            shape_text(l->g, &x->shape));
  return ir_move_axis(l->g, x, 0, transposed);
}

static void lower_gemm(Lowering *l) {
  double alpha = attr_float(l, "alpha", 1), beta = attr_float(l, "beta", 1);
  bool transpose_a = attr_int(l, "transA", 0), transpose_b = attr_int(l, "transB", 0);
  claim(l);
  Graph *g = l->g;
  Node *y =
      ir_with(g, OP_MUL, product(l, matrix(l, 0, transpose_a), matrix(l, 1, transpose_b)), alpha);
  if (has_input(l, 2) && beta != 0)
    y = ir_add(g, y, ir_broadcast(g, ir_with(g, OP_MUL, input(l, 2), beta), y->shape));
  output(l, 0, y);
}

const OnnxOp matmul_ops[] = {
    {"", "MatMul", 1, OPSET_REVIEWED, 2, lower_matmul, .weight = &linear_weight},
    {"", "Gemm", 7, OPSET_REVIEWED, 3, lower_gemm, .weight = &linear_weight},
    {0},
};
