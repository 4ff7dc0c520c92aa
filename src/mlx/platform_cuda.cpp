// The bridge to MLX's CUDA build. It makes buffers of MLX's internal type, which is why the version
// is pinned.
#include "mlx/backend/cuda/cuda.h"
#include "mlx/backend/cuda/device.h"
#include "mlx/bridge.hpp"

namespace platform {

void verify() {
  if (!mx::cu::is_available()) throw std::runtime_error("the installed MLX is not the CUDA build");
}

// Device -1 keeps MLX from moving or freeing the memory.
mx::array wrap(void *data, const mx::Shape &shape, mx::Dtype dtype, size_t bytes) {
  auto forget = [](mx::allocator::Buffer buffer) {
    delete static_cast<mx::cu::CudaBuffer *>(buffer.ptr());
  };
  mx::allocator::Buffer buffer(new mx::cu::CudaBuffer{data, bytes, -1});
  return mx::array(mx::allocator::Data(buffer, forget), shape, dtype);
}

// Not array::data, which would move the buffer to managed memory.
void *data(mx::array &array) { return mx::gpu_ptr<void>(array); }

}  // namespace platform
