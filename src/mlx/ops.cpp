// One call of MLX for each operation. Whatever takes a decision or several calls is in C.
#include <algorithm>
#include <map>

#include "mlx/bridge.hpp"

namespace {

using Array = const mx::array &;
using Ints = std::vector<int>;
using Unary = mx::array (*)(Array, mx::StreamOrDevice);
using Binary = mx::array (*)(Array, Array, mx::StreamOrDevice);

Unary unary(int op) {
  static const std::map<int, Unary> functions = {
      {OP_NEG, mx::negative},  {OP_ABS, mx::abs},       {OP_FLOOR, mx::floor},
      {OP_CEIL, mx::ceil},     {OP_ROUND, mx::round},   {OP_SQRT, mx::sqrt},
      {OP_EXP, mx::exp},       {OP_EXPM1, mx::expm1},   {OP_LOG, mx::log},
      {OP_LOG1P, mx::log1p},   {OP_SIN, mx::sin},       {OP_COS, mx::cos},
      {OP_TAN, mx::tan},       {OP_ASIN, mx::arcsin},   {OP_ACOS, mx::arccos},
      {OP_ATAN, mx::arctan},   {OP_SINH, mx::sinh},     {OP_COSH, mx::cosh},
      {OP_TANH, mx::tanh},     {OP_ASINH, mx::arcsinh}, {OP_ACOSH, mx::arccosh},
      {OP_ATANH, mx::arctanh}, {OP_ERF, mx::erf},       {OP_SIGMOID, mx::sigmoid}};
  return functions.at(op);
}

Binary binary(int op) {
  static const std::map<int, Binary> functions = {{OP_ADD, mx::add},
                                                  {OP_SUB, mx::subtract},
                                                  {OP_MUL, mx::multiply},
                                                  {OP_DIV, mx::divide},
                                                  {OP_POW, mx::power},
                                                  {OP_MIN, mx::minimum},
                                                  {OP_MAX, mx::maximum},
                                                  {OP_AND, mx::bitwise_and},
                                                  {OP_OR, mx::bitwise_or},
                                                  {OP_XOR, mx::bitwise_xor},
                                                  {OP_SHL, mx::left_shift},
                                                  {OP_SHR, mx::right_shift},
                                                  {OP_EQ, mx::equal},
                                                  {OP_LT, mx::less},
                                                  {OP_LE, mx::less_equal},
                                                  {OP_MATMUL, mx::matmul},
                                                  {MLX_FLOOR_DIVIDE, mx::floor_divide},
                                                  {MLX_REMAINDER, mx::remainder}};
  return functions.at(op);
}

mx::array reduce(const MlxCall &c, Array x, mx::Stream s) {
  auto axes = list_of<Ints>(c.axes);
  if (c.combine == OP_ADD) return mx::sum(x, axes, true, s);
  if (c.combine == OP_MUL) return mx::prod(x, axes, true, s);
  return c.combine == OP_MIN ? mx::min(x, axes, true, s) : mx::max(x, axes, true, s);
}

mx::array cumulate(const MlxCall &c, Array x, mx::Stream s) {
  int axis = static_cast<int>(c.axis);
  if (c.combine == OP_ADD) return mx::cumsum(x, axis, c.reverse, !c.exclusive, std::nullopt, s);
  if (c.combine == OP_MUL) return mx::cumprod(x, axis, c.reverse, !c.exclusive, std::nullopt, s);
  return c.combine == OP_MIN ? mx::cummin(x, axis, c.reverse, !c.exclusive, s)
                             : mx::cummax(x, axis, c.reverse, !c.exclusive, s);
}

mx::array scatter(const MlxCall &c, const std::vector<mx::array> &in, mx::Stream s) {
  mx::array rows = mx::expand_dims(in[2], 1, s);
  switch (c.combine) {
    case OP_ADD: return mx::scatter_add(in[0], in[1], rows, 0, s);
    case OP_MUL: return mx::scatter_prod(in[0], in[1], rows, 0, s);
    case OP_MIN: return mx::scatter_min(in[0], in[1], rows, 0, s);
    case OP_MAX: return mx::scatter_max(in[0], in[1], rows, 0, s);
    default: return mx::scatter(in[0], in[1], rows, 0, s);
  }
}

// Metal's kernel for depthwise rows is chosen if nothing pads their start, and reads past their
// end.
mx::array convolve(const MlxCall &c, mx::array x, Array weight, mx::Stream s) {
  auto low = list_of<Ints>(c.low), high = list_of<Ints>(c.high);
  if (x.ndim() == 3 && c.groups == x.shape(2) && !low[0] && high[0])
    x = mx::pad(x, {1}, {0}, {std::exchange(high[0], 0)}, mx::array(0, x.dtype()), "constant", s);
  return mx::conv_general(x, weight, list_of<Ints>(c.steps), low, high, list_of<Ints>(c.dilations),
                          {}, static_cast<int>(c.groups), false, s);
}

mx::array call(const MlxCall &c, const std::vector<mx::array> &in, mx::Stream s) {
  auto shape = list_of<mx::Shape>(c.shape);
  int axis = static_cast<int>(c.axis);
  switch (c.op) {
    case OP_CAST: return in[0];
    case OP_AFTER: return mx::depends({in[0]}, {in[1]})[0];
    case MLX_CONTIGUOUS: return mx::contiguous(in[0], false, s);
    case OP_IOTA: return mx::arange(0, shape[0], 1, mx::int32, s);
    case OP_NOT:
      return in[0].dtype() == mx::bool_ ? mx::logical_not(in[0], s) : mx::bitwise_invert(in[0], s);
    case OP_BITCAST: return mx::view(in[0], mlx_dtype(c.dtype), s);
    case OP_SELECT: return mx::where(in[0], in[1], in[2], s);
    case OP_RESHAPE: return mx::reshape(in[0], shape, s);
    case OP_BROADCAST: return mx::broadcast_to(in[0], shape, s);
    case OP_TRANSPOSE: return mx::transpose(in[0], list_of<Ints>(c.axes), s);
    case OP_SLICE:
      return mx::slice(in[0], list_of<mx::Shape>(c.low), list_of<mx::Shape>(c.high),
                       list_of<mx::Shape>(c.steps), s);
    case OP_WINDOWS: return mx::as_strided(in[0], shape, list_of<mx::Strides>(c.steps), 0, s);
    case OP_CONCAT: return mx::concatenate(in, axis, s);
    case MLX_STACK: return mx::stack(in, 0, s);
    case OP_PAD:
      return mx::pad(in[0], list_of<Ints>(c.axes), list_of<mx::Shape>(c.low),
                     list_of<mx::Shape>(c.high), in[1], "constant", s);
    case OP_GATHER: return mx::take(in[0], in[1], axis, s);
    case OP_REDUCE: return reduce(c, in[0], s);
    case OP_ARGMAX:
      return c.reverse ? mx::argmin(in[0], axis, true, s) : mx::argmax(in[0], axis, true, s);
    case OP_CUMULATE: return cumulate(c, in[0], s);
    case OP_ARGSORT: return mx::argsort(in[0], axis, s);
    case OP_SCATTER: return scatter(c, in, s);
    case OP_SOFTMAX: return mx::softmax(in[0], -1, true, s);
    case OP_CONV: return convolve(c, in[0], in[1], s);
    default: return c.count == 1 ? unary(c.op)(in[0], s) : binary(c.op)(in[0], in[1], s);
  }
}

void refuse_as_metal(const MlxCall &c, const std::vector<mx::array> &in) {
  auto is_double = [](Array x) { return x.dtype() == mx::float64; };
  if (c.dtype == F64 || std::any_of(in.begin(), in.end(), is_double))
    throw std::invalid_argument("Metal has no float64");
  if (c.op == OP_SCATTER && in[0].itemsize() == sizeof(int64_t))
    throw std::invalid_argument("Metal has no 64-bit scatter");
  // A compiled kernel also takes its result, the strides, the shape and the rank.
  if (c.op == MLX_PROGRAM && c.count + 4 > METAL_KERNEL_ARGUMENTS)
    throw std::invalid_argument("Metal has too few kernel arguments");
}

}  // namespace

mx::array mlx_apply(const MlxCall &c, const std::vector<mx::array> &in) {
  mx::Stream stream = mlx_stream(c.device);
  if (c.device == MLX_AS_METAL) refuse_as_metal(c, in);
  mx::array result = (c.op >= MLX_LAYER_NORM ? mlx_native_call : call)(c, in, stream);
  return c.dtype ? mx::astype(result, mlx_dtype(c.dtype), stream) : result;
}
