// Reductions.
#include "onnx/registry.h"

typedef enum { SUM, MEAN } Reduction;

static void lower_reduce(Lowering *l) {
  Ints axes = attr_ints(l, "axes");
  bool keep_dims = attr_int(l, "keepdims", 1),
       none_if_empty = attr_int(l, "noop_with_empty_axes", 0);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  axes = axes_operand(l, axes, 1);
  uint32_t set =
      axes.count || none_if_empty ? axes_set(g, axes, ir_rank(x)) : axes_from(0, ir_rank(x));
  Node *y = l->variant == MEAN ? ir_mean(g, x, set) : ir_reduce(g, OP_ADD, x, set);
  output(l, 0, keep_dims ? y : ir_squeeze(g, y, set));
}

const OnnxOp reduce_ops[] = {
    {"", "ReduceSum", 1, OPSET_REVIEWED, 2, lower_reduce, SUM},
    {"", "ReduceMean", 1, OPSET_REVIEWED, 2, lower_reduce, MEAN},
    {0},
};
