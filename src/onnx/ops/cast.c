// Conversions between element types.
#include "onnx/registry.h"

static void lower_cast(Lowering *l) {
  attr_ignore(l, "to");        // it is the output's type
  attr_ignore(l, "saturate");  // these two concern storage types
  attr_ignore(l, "round_mode");
  claim(l);
  output(l, 0, ir_cast(l->g, input(l, 0), output_type(l, 0)));
}

const OnnxOp cast_ops[] = {
    {"", "Cast", 6, OPSET_REVIEWED, 1, lower_cast},
    {0},
};
