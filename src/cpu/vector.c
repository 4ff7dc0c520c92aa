#include "cpu/vector.h"

#include <stdlib.h>

const VectorCode *vector_code(void) {
#ifdef __x86_64__
  // Tests reach the narrower code this way.
  const char *limit = getenv("ONNXRUNTIME_EP_MLX_TEST_LANES");
  long lanes = limit ? strtol(limit, NULL, 10) : MOST_LANES;
  if (lanes >= vector_avx512.lanes && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    return &vector_avx512;
  if (lanes >= vector_avx2.lanes && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return &vector_avx2;
#endif
  return &vector_plain;
}
