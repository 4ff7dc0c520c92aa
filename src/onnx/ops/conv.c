// Convolutions.
#include "onnx/convolution.h"

static const WeightLayout conv_weight = {.input = 1, .permutation = inputs_last};

static void lower_conv(Lowering *l) {
  Window window = convolution_attributes(l);
  claim(l);
  output(l, 0, convolve(l->g, input(l, 0), input(l, 1), optional_input(l, 2), &window));
}

const OnnxOp conv_ops[] = {
    {"", "Conv", 1, OPSET_REVIEWED, 3, lower_conv, .weight = &conv_weight},
    {0},
};
