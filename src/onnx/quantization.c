#include "onnx/quantization.h"

#include <inttypes.h>

Node *per_axis(Graph *g, Node *parameter, const Node *x, int64_t axis) {
  if (!parameter || guard_is(g, ir_size(g, parameter), 1)) return per_tensor(g, parameter);
  int at = ir_axis(g, axis, ir_rank(x));
  if (ir_rank(parameter) != 1 || !guard_equal(g, ir_dim(g, parameter, 0), ir_dim(g, x, at)))
    ir_fail(g, "a scale or zero point of shape %s does not fit axis %d of shape %s",
            shape_text(g, &parameter->shape), at, shape_text(g, &x->shape));
  for (int i = at + 1; i < ir_rank(x); i++) parameter = ir_unsqueeze(g, parameter, -1);
  return parameter;
}

Node *per_block(Graph *g, Node *parameter, Shape shape, int64_t axis, int64_t block) {
  if (!parameter) return NULL;
  if (block < 1) ir_fail(g, "the block size is %" PRId64, block);
  int at = ir_axis(g, axis, shape.rank);
  Sym *size = sym_int(g, min64(block, MAX_DIMENSION));
  Shape blocks = shape;
  blocks.dim[at] = sym_ceil_div(g, shape.dim[at], size);
  if (!shape_guard_equal(g, &blocks, &parameter->shape))
    ir_fail(g, "a scale or zero point of shape %s does not fit shape %s in blocks of %" PRId64,
            shape_text(g, &parameter->shape), shape_text(g, &shape), block);
  if (guard_is(g, blocks.dim[at], 1)) return ir_broadcast(g, parameter, shape);
  Node *repeated = ir_unsqueeze(g, parameter, at + 1);
  Shape spread = repeated->shape;
  spread.dim[at + 1] = size;
  repeated = ir_flatten(g, ir_broadcast(g, repeated, spread), at, at + 2);
  return ir_slice(g, repeated, at, sym_int(g, 0), shape.dim[at], 1);
}

Quantized quantized_input(Lowering *l, int first) {
  return (Quantized){input(l, first), per_tensor(l->g, input(l, first + 1)),
                     per_tensor(l->g, optional_input(l, first + 2))};
}
