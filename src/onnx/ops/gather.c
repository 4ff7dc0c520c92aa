// Reading and writing by index.
#include "onnx/registry.h"

static void lower_gather(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 0);
  claim(l);
  Node *x = input(l, 0);
  output(l, 0, ir_gather(l->g, x, ir_check_index(l->g, input(l, 1), ir_dim(l->g, x, axis)), axis));
}

const OnnxOp gather_ops[] = {
    {"", "Gather", 1, OPSET_REVIEWED, 2, lower_gather, .flags = TAKES_STORAGE},
    {0},
};
