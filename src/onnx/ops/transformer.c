// The fused norms, activations and gates of ONNX Runtime's transformer optimizer and exporters.
// Each is spelled as the nodes that it replaced, so that our own fusions find them again.
#include "onnx/activations.h"
#include "onnx/attending.h"
#include "onnx/numerics.h"
#include "onnx/quantization.h"
#include "onnx/registry.h"

static const WeightLayout linear_weight = {1, store_outputs_first};

// `addend` may be NULL, and must not enlarge `x`.
static Node *plus(Graph *g, Node *x, Node *addend) {
  if (!addend) return x;
  ir_broadcast(g, addend, x->shape);  // or raises
  return ir_add(g, x, addend);
}

// ---- Norms

// The variant says whether the mean is taken out, and a shift added.
static void lower_skip_norm(Lowering *l) {
  double epsilon = attr_float(l, "epsilon", 1e-12);
  claim(l);
  Graph *g = l->g;
  bool centered = l->variant;
  Node *sum = plus(g, plus(g, input(l, 0), optional_input(l, centered ? 4 : 3)), input(l, 1));
  Node *shift = centered ? optional_input(l, 3) : NULL;
  output(l, 0, ir_broadcast(g, ir_norm(g, sum, input(l, 2), shift, epsilon, centered), sum->shape));
  output(l, 3, sum);
  if (!has_output(l, 1) && !has_output(l, 2)) return;
  uint32_t last = axis_bit(ir_rank(sum) - 1);
  Node *x = ir_cast(g, sum, F32), *mean = ir_mean(g, x, last);
  if (!centered) mean = ir_full(g, F32, mean->shape, 0);
  output(l, 1, mean);
  output(l, 2, inverse_deviation(g, mean_square(g, ir_sub(g, x, mean), last), epsilon));
}

static Node *embed(Lowering *l, int table_index, Node *ids) {
  Graph *g = l->g;
  Node *table = require_rank(g, input(l, table_index), 2, "an embedding table");
  return ir_gather(g, table, check_position(g, ids, ir_dim(g, table, 0)), 0);
}

static void lower_embed_layer_norm(Lowering *l) {
  double epsilon = attr_float(l, "epsilon", 1e-12);
  attr_ignore(l, "mask_index_type");  // it serves shape inference
  claim(l);
  Graph *g = l->g;
  Node *ids = require_rank(g, input(l, 0), 2, "input_ids");
  Node *positions = has_input(l, 8) ? input(l, 8) : ir_iota(g, I64, ir_dim(g, ids, 1));
  Node *sum = plus(g, embed(l, 2, ids), embed(l, 3, positions));
  if (has_input(l, 1)) sum = plus(g, sum, embed(l, 4, input(l, 1)));
  output(l, 0, ir_norm(g, sum, input(l, 5), input(l, 6), epsilon, true));
  output(l, 2, sum);
  Node *mask = has_input(l, 7) ? input(l, 7) : ir_int(g, I32, 0);
  Node *counted = ir_cast(g, ir_with(g, OP_EQ, ir_broadcast(g, mask, ids->shape), 1), I32);
  output(l, 1, ir_flatten(g, ir_reduce(g, OP_ADD, counted, axis_bit(1)), 0, 2));
}

// Each run of as many elements as the scale has is normalised by itself.
static void lower_gated_rms_norm(Lowering *l) {
  static const char *const activations[] = {"silu", "swish", "sigmoid", NULL};
  bool is_sigmoid = attr_choice(l, "activation", activations) == 2;
  double epsilon = attr_float(l, "epsilon", 1e-5);
  claim(l);
  Graph *g = l->g;
  Node *x = ir_widen(g, input(l, 0)), *scale = ir_widen(g, input(l, 1));
  Node *gate = ir_broadcast(g, ir_widen(g, input(l, 2)), x->shape);
  Sym *size = ir_size(g, scale);
  // With the leading axes kept and the gate first, the product joins the norm's kernel.
  Shape runs = x->shape;
  runs.rank = (int)max64(0, runs.rank - 1);
  if (!ir_rank(x) || !guard_is(g, sym_mod(g, ir_dim(g, x, -1), size), 0)) runs.rank = 0;
  shape_push(g, &runs, sym_div(g, shape_product(g, &x->shape, runs.rank, ir_rank(x)), size));
  shape_push(g, &runs, size);
  Node *y = ir_norm(g, ir_reshape(g, x, runs), scale, NULL, epsilon, false);
  gate = is_sigmoid ? ir_unary(g, OP_SIGMOID, gate) : activation_swish(g, gate, 1);
  output(l, 0, ir_cast(g, ir_mul(g, gate, ir_reshape(g, y, x->shape)), output_type(l, 0)));
}

// ---- Activations

// The variant says whether it is the tanh approximation.
static void lower_gelu(Lowering *l) {
  claim(l);
  Node *x = plus(l->g, input(l, 0), optional_input(l, 1));
  output(l, 0, l->variant ? activation_tanh_gelu(l->g, x) : activation_gelu(l->g, x));
}

static void lower_gemm_fast_gelu(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  Node *weight = ir_move_axis(g, require_rank(g, input(l, 1), 2, "the weight"), 0, 1);
  output(l, 0, activation_tanh_gelu(g, ir_linear(g, input(l, 0), weight, optional_input(l, 2))));
}

static void lower_quick_gelu(Lowering *l) {
  double alpha = attr_float(l, "alpha", 1.702);
  claim(l);
  output(l, 0, activation_swish(l->g, input(l, 0), alpha));
}

static void lower_bias_split_gelu(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  // Each half takes its own bias, so that the whole sum is never stored.
  Node *x = input(l, 0), *bias = ir_broadcast(g, input(l, 1), x->shape), *halves[2];
  for (int i = 0; i < 2; i++)
    halves[i] = plus(g, ir_part(g, split_heads(g, x, 2), -2, i, 1),
                     ir_part(g, split_heads(g, bias, 2), -2, i, 1));
  output(l, 0, merge_heads(g, ir_mul(g, halves[0], activation_gelu(g, halves[1]))));
}

// The scaled input and its sigmoid are each rounded to the input's type.
static void lower_scaled_silu(Lowering *l) {
  double alpha = attr_float(l, "alpha", 1);
  claim(l);
  Graph *g = l->g;
  Node *x = ir_widen(g, input(l, 0));
  Node *scale = has_input(l, 1) ? ir_cast(g, per_tensor(g, input(l, 1)), x->dtype)
                                : ir_float(g, x->dtype, alpha);
  x = ir_cast(g, ir_mul(g, x, scale), output_type(l, 0));
  output(l, 0, ir_mul(g, x, ir_cast(g, ir_unary(g, OP_SIGMOID, ir_widen(g, x)), x->dtype)));
}

// The rows of the bias either repeat as a whole, or each serves several rows in succession.
static void lower_bias_softmax(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 1);
  bool is_inner = attr_int(l, "is_inner_broadcast", 0);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *bias = input(l, 1);
  Sym *size = shape_product(g, &x->shape, ir_axis(g, axis, ir_rank(x)), ir_rank(x));
  Sym *rows = sym_div(g, ir_size(g, bias), size);
  Sym *repeats = sym_div(g, ir_size(g, x), ir_size(g, bias));
  bias = ir_unsqueeze(g, ir_reshape(g, bias, SHAPE(rows, size)), is_inner);
  Node *scores =
      ir_reshape(g, x, is_inner ? SHAPE(rows, repeats, size) : SHAPE(repeats, rows, size));
  Node *y = ir_softmax(g, ir_add(g, ir_widen(g, scores), ir_widen(g, bias)), 2);
  output(l, 0, ir_reshape(g, ir_cast(g, y, x->dtype), x->shape));
}

// ---- Sums

static void lower_bias_add(Lowering *l) {
  claim(l);
  output(l, 0, plus(l->g, plus(l->g, input(l, 0), input(l, 1)), input(l, 2)));
}

static void lower_gated_add(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  Node *gate = ir_widen(g, input(l, 2));
  if (has_input(l, 3)) gate = ir_unary(g, OP_SIGMOID, ir_matmul(g, gate, ir_widen(g, input(l, 3))));
  Node *gated = ir_cast(g, ir_mul(g, ir_widen(g, input(l, 1)), gate), output_type(l, 0));
  output(l, 0, plus(g, input(l, 0), gated));
}

const OnnxOp transformer_ops[] = {
    {MICROSOFT, "SkipLayerNormalization", 1, 1, 5, lower_skip_norm, .variant = true},
    {MICROSOFT, "SkipSimplifiedLayerNormalization", 1, 1, 4, lower_skip_norm},
    {MICROSOFT, "EmbedLayerNormalization", 1, 1, 9, lower_embed_layer_norm},
    {MICROSOFT, "GatedRMSNorm", 1, 1, 3, lower_gated_rms_norm},
    {MICROSOFT, "Gelu", 1, 1, 1, lower_gelu},
    {MICROSOFT, "BiasGelu", 1, 1, 2, lower_gelu},
    {MICROSOFT, "FastGelu", 1, 1, 2, lower_gelu, .variant = true},
    {MICROSOFT, "GemmFastGelu", 1, 1, 3, lower_gemm_fast_gelu, .weight = &linear_weight},
    {MICROSOFT, "QuickGelu", 1, 1, 1, lower_quick_gelu},
    {MICROSOFT, "BiasSplitGelu", 1, 1, 2, lower_bias_split_gelu},
    {MICROSOFT, "ScaledSiLU", 1, 1, 2, lower_scaled_silu},
    {MICROSOFT, "BiasSoftmax", 1, 1, 2, lower_bias_softmax},
    {MICROSOFT, "BiasAdd", 1, 1, 3, lower_bias_add},
    {MICROSOFT, "GatedAdd", 1, 1, 4, lower_gated_add},
    {0},
};
