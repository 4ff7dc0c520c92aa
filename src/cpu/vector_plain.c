// The inner loops for what every processor of the architecture has: NEON, or SSE2.
#define LANES 4
#ifdef __aarch64__
#define PANEL_VECTORS 4
#else
#define PANEL_VECTORS 2
#endif
#define TARGET
#define TABLE vector_plain
#include "cpu/vector_code.h"
