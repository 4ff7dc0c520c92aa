// MLX's fast paths on Metal. Each is an OP_NATIVE node, and the IR around it makes up for where
// MLX's meaning differs from ours. They are left out with enable_compile=0, and on other devices.
#pragma once

#include "base/log.h"
#include "base/options.h"
#include "mlx/capabilities.h"

// Replaces the fused nodes for which Metal has a kernel.
void native_arrange(Graph *g, Region *region, int device, const Options *options,
                    const Logger *logger);

// `region`, which is decomposed, with its runs of elementwise nodes as programs that MLX compiles.
const Region *native_group(Graph *g, const Region *region, int device, const Options *options);

static inline bool native_is_on(int device, const Options *options) {
  return options->enable_compile && mlx_capabilities(device)->fast_paths;
}

Node *native_attention(Graph *g, const Node *attention);  // or NULL
