// Plays the OP_NATIVE nodes of Metal. Their `call` is one of the bridge's fast paths, or this one.
// For MLX_KERNEL, `name` is a MetalLaunch's variant, `number` identifies that text, and the first
// setting counts the threads of a threadgroup.
#pragma once

#include "mlx/player.h"

// (scales, packed zero points, the byte of each block, its shift): -zero * scale. It is one node
// because its steps are much larger than the zero points, and would not be hoisted.
enum { PACKED_OFFSETS = -1 };

// Under Metal's table on a CPU, it names a library that runs the kernels; see tests/metal.py.
#define EMULATOR_VARIABLE "ONNXRUNTIME_EP_MLX_TEST_METAL_EMULATOR"

MlxArray *native_translate(Player *p, const Node *native, MlxArray *const *in);
