// Determinants and inverses.
#include "onnx/registry.h"

static void lower_elimination(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  bool inverts = l->variant;
  Node *x = input(l, 0);
  if (ir_rank(x) < 2 || !guard_equal(g, ir_dim(g, x, -1), ir_dim(g, x, -2)))
    ir_fail(g, "shape %s is not that of square matrices", shape_text(g, &x->shape));
  Node *a = ir_flatten(g, ir_widen(g, x), 0, ir_rank(x) - 2);
  Node *y = ir_eliminate(g, a, inverts);
  Shape shape = x->shape;
  if (!inverts) shape.rank -= 2;
  output(l, 0, ir_cast(g, ir_reshape(g, y, shape), x->dtype));
}

const OnnxOp elimination_ops[] = {
    {"", "Det", 11, OPSET_REVIEWED, 1, lower_elimination, false},
    {MICROSOFT, "Inverse", 1, 1, 1, lower_elimination, true},
    {0},
};
