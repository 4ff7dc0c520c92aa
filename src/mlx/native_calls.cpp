// The calls behind native.h.
#include <map>

#include "mlx/bridge.hpp"
#include "mlx/fast_primitives.h"

namespace {

using Arrays = std::vector<mx::array>;

Arrays interpret(const char *program, int device, Arrays values) {
  auto next = [&] {
    return static_cast<int>(std::strtol(program, const_cast<char **>(&program), 10));
  };
  while (program[0] && program[1]) {
    MlxCall step = {};
    step.op = next(), step.dtype = static_cast<DType>(next()), step.count = next();
    step.device = device;
    Arrays in;
    for (int i = 0; i < step.count; i++) in.push_back(values.at(next()));
    values.push_back(mlx_apply(step, in));
  }
  return {values.back()};
}

mx::array run_program(const MlxCall &c, const Arrays &in) {
  constexpr size_t most_programs = 1024;
  // Never destroyed: at exit that would happen on another thread than their traces'.
  static auto &programs = *new std::map<std::string, std::function<Arrays(const Arrays &)>>;
  // On the CPU each kernel takes a second of g++, so most tests only trace.
  if (c.device == MLX_AS_METAL && !std::getenv("ONNXRUNTIME_EP_MLX_TEST_KERNELS"))
    mx::set_compile_mode(mx::CompileMode::no_fuse);
  if (programs.size() == most_programs) programs.clear();
  auto &compiled = programs[std::to_string(c.device) + ' ' + c.program];
  auto traced = [program = std::string(c.program), device = c.device](const Arrays &values) {
    return interpret(program.c_str(), device, values);
  };
  if (!compiled) compiled = mx::compile(traced, true);
  return compiled(in)[0];
}

mx::array launch_kernel(const MlxCall &c, const Arrays &in, mx::StreamOrDevice s) {
  const MlxKernel &k = *c.kernel;
  static auto &kernels = *new std::map<std::string, mx::fast::CustomKernelFunction>;
  auto &kernel = kernels[k.name];
  if (!kernel)
    kernel =
        mx::fast::metal_kernel(k.name, {k.inputs, k.inputs + c.count}, {"out"}, k.body, k.header);
  return kernel(in, {list_of<mx::Shape>(c.shape)}, {mlx_dtype(c.dtype)},
                {k.groups * k.group_threads, 1, 1}, {k.group_threads, 1, 1}, {}, std::nullopt,
                false, s)[0];
}

// Without Metal, MLX writes a kernel's source only while it traces a function for export.
mx::array emulate_kernel(const MlxCall &c, Arrays arrays, mx::Stream s) {
  std::string source;
  auto trace = [&](const Arrays &traced) {
    mx::array out = launch_kernel(c, traced, mx::Device(mx::Device::gpu));
    source = std::get<1>(static_cast<mx::fast::CustomKernel &>(out.primitive()).state());
    return traced;
  };
  mx::export_function([](const mx::ExportCallbackInput & /*part*/) {}, trace, arrays);
  arrays.push_back(mx::full(list_of<mx::Shape>(c.shape), NAN, mlx_dtype(c.dtype), s));
  for (mx::array &each : arrays) each = mx::contiguous(each, false, s);
  mx::eval(arrays);
  std::vector<void *> buffers;
  std::vector<size_t> bytes;
  for (mx::array &each : arrays)
    buffers.push_back(each.data<char>()), bytes.push_back(each.nbytes());
  const MlxKernel &k = *c.kernel;
  if (!k.emulate(source.c_str(), buffers.data(), bytes.data(), k.groups, k.group_threads))
    throw std::runtime_error("the emulator of Metal has failed");
  return arrays.back();
}

}  // namespace

mx::array mlx_native_call(const MlxCall &c, const Arrays &in, mx::Stream s) {
  auto given = [&](bool is_given, int index) {
    return is_given ? std::optional(in[index]) : std::nullopt;
  };
  switch (c.op) {
    case MLX_LAYER_NORM:
      return mx::fast::layer_norm(in[0], given(c.settings[0], 1), given(c.settings[1], c.count - 1),
                                  c.number, s);
    case MLX_RMS_NORM: return mx::fast::rms_norm(in[0], given(c.settings[0], 1), c.number, s);
    case MLX_ADDMM: return mx::addmm(in[2], in[0], mx::transpose(in[1], s), 1, 1, s);
    case MLX_QUANTIZED_MATMUL:
      return mx::quantized_matmul(in[0], mx::view(in[1], mx::uint32, s), in[2], in[3], true,
                                  c.settings[0], c.settings[1], "affine", s);
    case MLX_GATHER_MM:
      return mx::gather_mm(in[0], mx::swapaxes(in[1], 1, 2, s), {}, in[2], c.number != 0, s);
    case MLX_GATHER_QMM:
      return mx::gather_qmm(in[0], mx::view(in[1], mx::uint32, s), in[2], in[3], {}, in[4], true,
                            c.settings[0], c.settings[1], "affine", {}, c.number != 0, s);
    case MLX_SDPA:  // forced, as MLX's other way has scores in half precision
      return mx::fast::scaled_dot_product_attention(
          in[0], in[1], in[2], c.number, -1, c.settings[0] ? "causal" : "", given(c.count > 3, 3),
          {}, c.device == MLX_METAL, s);
    case MLX_KERNEL:
      return c.device == MLX_AS_METAL ? emulate_kernel(c, in, s) : launch_kernel(c, in, s);
    default: return run_program(c, in);
  }
}
