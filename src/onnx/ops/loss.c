// Classification losses.
#include "onnx/activations.h"
#include "onnx/indexing.h"
#include "onnx/registry.h"

typedef enum { MEAN, SUM, NONE } Reduction;

// Scores are [batch, classes, ..], labels [batch, ..] and weights [classes].
static void require_shapes(Graph *g, const Node *scores, const Node *labels, const Node *weights) {
  Sym *classes = ir_dim(g, scores, 1);
  Shape shape = SHAPE(ir_dim(g, scores, 0));
  shape_extend(g, &shape, &scores->shape, 2, ir_rank(scores));
  if (!shape_guard_equal(g, &shape, &labels->shape))
    ir_fail(g, "labels of shape %s do not fit scores of shape %s", shape_text(g, &labels->shape),
            shape_text(g, &scores->shape));
  if (weights && !shape_guard_equal(g, &SHAPE(classes), &weights->shape))
    ir_fail(g, "weights of shape %s do not fit scores of shape %s", shape_text(g, &weights->shape),
            shape_text(g, &scores->shape));
  if (guard_is(g, classes, 0)) ir_fail(g, "there are no classes");
}

static Node *total(Graph *g, Node *x) {
  return ir_reshape(g, ir_reduce(g, OP_ADD, x, axes_from(0, ir_rank(x))), SCALAR_SHAPE);
}

// The variant says whether the scores pass a log-softmax first.
static void lower_loss(Lowering *l) {
  static const char *const reductions[] = {[MEAN] = "mean", [SUM] = "sum", [NONE] = "none", NULL};
  Reduction reduction = attr_choice(l, "reduction", reductions);
  const OnnxAttr *ignored = attr_find(l, "ignore_index", ATTR_INT);
  claim(l);
  Graph *g = l->g;
  Node *scores = ir_widen(g, input(l, 0)), *labels = ir_cast(g, input(l, 1), I64);
  Node *weights = optional_input(l, 2), *zero = ir_float(g, scores->dtype, 0);
  require_shapes(g, scores, labels, weights);
  if (l->variant) scores = activation_log_softmax(g, scores, 1);

  Node *counts = ir_full(g, BOOL, labels->shape, 1);
  if (ignored)
    counts = ir_unary(g, OP_NOT, ir_binary(g, OP_EQ, labels, ir_int(g, I64, ignored->ints[0])));
  labels = check_below(g, zero_unless(g, counts, labels), ir_dim(g, scores, 1),
                       "a label is out of range");
  weights = weights ? ir_gather(g, ir_widen(g, weights), labels, 0) : ir_float(g, zero->dtype, 1);
  Node *picked = ir_squeeze(g, take_along(g, scores, ir_unsqueeze(g, labels, 1), 1), axis_bit(1));
  Node *loss = ir_select(g, counts, ir_unary(g, OP_NEG, ir_mul(g, picked, weights)), zero);
  if (reduction != NONE) loss = total(g, loss);
  if (reduction == MEAN) loss = ir_div(g, loss, total(g, ir_select(g, counts, weights, zero)));
  output(l, 0, ir_cast(g, loss, input_type(l, 0)));
  output(l, 1, ir_cast(g, scores, input_type(l, 0)));
}

const OnnxOp loss_ops[] = {
    {"", "NegativeLogLikelihoodLoss", 12, OPSET_REVIEWED, 3, lower_loss, false},
    {"", "SoftmaxCrossEntropyLoss", 12, OPSET_REVIEWED, 3, lower_loss, true},
    {0},
};
