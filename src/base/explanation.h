// What becomes of a model, noted for the caller of ort_mlx_explain_begin. On any other thread these
// do nothing. They copy their texts, and never fail.
#pragma once

#include <stdbool.h>
#include <stdint.h>

bool explain_is_open(void);
// ONNX Runtime offers a graph again after it has inlined functions. The last offer counts.
void explain_new_offer(void);
void explain_declined(const char *node, const char *op, const char *reason);
void explain_partition(int64_t nodes);
void explain_kernel(const char *name, const char *origin);
