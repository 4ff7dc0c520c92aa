// The bridge to MLX's build for macOS, which serves both the GPU and the CPU.
#include <unistd.h>

#include "mlx/bridge.hpp"

namespace platform {

// Metal takes whole pages only, so the array is a view of the pages that the data lies in. Nothing
// writes to them. A small copy costs less than mapping, and kernels want their operands aligned.
mx::array wrap(void *data, const mx::Shape &shape, mx::Dtype dtype, size_t bytes) {
  constexpr size_t least_mapped = 64 << 10, alignment = 16;
  size_t page = getpagesize(), offset = reinterpret_cast<uintptr_t>(data) % page;
  if (bytes < least_mapped || offset % alignment) return mlx_copy_of(data, shape, dtype, bytes);
  auto buffer = mx::allocator::make_buffer(static_cast<char *>(data) - offset,
                                           (offset + bytes + page - 1) / page * page);
  if (!buffer.ptr()) return mlx_copy_of(data, shape, dtype, bytes);
  mx::array pages(mx::allocator::Data(buffer, mx::allocator::release), {1}, mx::uint8);
  return mlx_view_of(pages, offset, shape, dtype);
}

}  // namespace platform
