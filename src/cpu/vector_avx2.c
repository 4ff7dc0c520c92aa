// The inner loops for AVX2.
#ifdef __x86_64__
#define LANES 8
#define PANEL_VECTORS 2
#define TARGET __attribute__((target("avx2,fma")))
#define TABLE vector_avx2
#include "cpu/vector_code.h"
#endif
