// The bridge to MLX's CPU build.
#include "mlx/bridge.hpp"

// MLX's wheel links the reference BLAS, which is 18 times slower than OpenBLAS. These definitions
// come before that library in libmlx's lookup order, because the bridge is what loads libmlx.
#define FORWARD_GEMM(name, T)                                                                      \
  extern "C" void scipy_##name(int, int, int, int, int, int, T, const T *, int, const T *, int, T, \
                               T *, int);                                                          \
  extern "C" __attribute__((visibility("default"))) void name(                                     \
      int order, int transpose_a, int transpose_b, int m, int n, int k, T alpha, const T *a,       \
      int lda, const T *b, int ldb, T beta, T *c, int ldc) {                                       \
    scipy_##name(order, transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);   \
  }
FORWARD_GEMM(cblas_sgemm, float)
FORWARD_GEMM(cblas_dgemm, double)

namespace platform {

// A CPU buffer of MLX is its size followed by its data. MLX reads the size only to choose between
// two ways that are both right, so any readable word will do.
mx::array wrap(void *data, const mx::Shape &shape, mx::Dtype dtype, size_t bytes) {
  constexpr uintptr_t smallest_page = 4096;
  if (reinterpret_cast<uintptr_t>(data) % smallest_page < sizeof(size_t))
    return mlx_copy_of(data, shape, dtype, bytes);
  mx::allocator::Buffer buffer(static_cast<size_t *>(data) - 1);
  return mx::array(mx::allocator::Data(buffer, [](mx::allocator::Buffer) {}), shape, dtype);
}

}  // namespace platform
