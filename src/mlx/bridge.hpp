// What the bridge's C++ files share.
#pragma once

#include <string>

#include "mlx/bridge.h"
#include "mlx/config.h"
#include "mlx/mlx.h"

namespace mx = mlx::core;

struct MlxArray {
  mx::array value;
};

mx::Dtype mlx_dtype(DType dtype);
mx::Stream mlx_stream(int device);
// These take `in` in place of the call's handles.
mx::array mlx_apply(const MlxCall &call, const std::vector<mx::array> &in);
mx::array mlx_native_call(const MlxCall &call, const std::vector<mx::array> &in, mx::Stream stream);
mx::config::ScopedUpdate mlx_precision(bool tf32);

template <class List>
List list_of(const MlxInts &ints) {
  return List(ints.items, ints.items + ints.count);
}

// Runs `work`, and turns what it throws into a message.
template <class Work>
const char *guarded(Work work) noexcept {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception &error) {
    message = error.what();
    return message.c_str();
  } catch (...) {
    return "an unknown exception";
  }
}

// The part that differs between builds of MLX: platform_*.cpp.
namespace platform {
void verify();
mx::array wrap(void *data, const mx::Shape &shape, mx::Dtype dtype, size_t bytes);
void *data(mx::array &array);
}  // namespace platform

mx::array mlx_copy_of(const void *data, const mx::Shape &shape, mx::Dtype dtype, size_t bytes);
// Dense elements, from `offset` bytes into the buffer of `whole`.
mx::array mlx_view_of(const mx::array &whole, size_t offset, const mx::Shape &shape,
                      mx::Dtype dtype);
