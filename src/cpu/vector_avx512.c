// The inner loops for AVX-512.
#ifdef __x86_64__
#define LANES 16
#define PANEL_VECTORS 4
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")))
#define TABLE vector_avx512
#include "cpu/vector_code.h"
#endif
