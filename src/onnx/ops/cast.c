// Conversions between element types.
#include "onnx/registry.h"
#include "onnx/storage_types.h"

// Also CastLike: either way, the target is the output's type.
static void lower_cast(Lowering *l) {
  static const char *const roundings[] = {
      [ROUND_UP] = "up", [ROUND_DOWN] = "down", [ROUND_NEAREST] = "nearest", NULL};
  attr_ignore(l, "to");
  Encoding encoding = {attr_int(l, "saturate", 1), attr_choice(l, "round_mode", roundings)};
  claim(l);
  DType from = input_type(l, 0), to = output_type(l, 0);
  Node *x = input(l, 0);
  output(l, 0, from == to ? x : storage_encode(l->g, storage_decode(l->g, x, from), to, encoding));
}

static void lower_bit_cast(Lowering *l) {
  attr_ignore(l, "to");
  claim(l);
  Graph *g = l->g;
  DType from = input_type(l, 0), to = output_type(l, 0);
  if (dtype_bits(from) != dtype_bits(to))
    ir_fail(g, "%s and %s differ in size", dtype_name(from), dtype_name(to));
  Node *x = input(l, 0);
  if (dtype_is_storage(to)) {
    output(l, 0, storage_of_bits(g, x, to));
  } else {  // a bool must stay 0 or 1
    output(l, 0, from == BOOL || to == BOOL ? ir_cast(g, x, to) : ir_bitcast(g, x, to));
  }
}

const OnnxOp cast_ops[] = {
    {"", "Cast", 6, OPSET_REVIEWED, 1, lower_cast, .flags = TAKES_STORAGE},
    {"", "CastLike", 15, OPSET_REVIEWED, 2, lower_cast, .flags = TAKES_STORAGE},
    {"", "BitCast", 26, OPSET_REVIEWED, 1, lower_bit_cast, .flags = TAKES_STORAGE},
    {0},
};
