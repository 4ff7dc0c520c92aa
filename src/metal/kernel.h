// Metal kernels of our own, for the fused nodes that MLX lacks. Each is the body of a function in
// kernels/NAME.metal, whose signature MLX writes. It runs in threadgroups of four SIMD-groups,
// reads dense inputs, and fills the float32 tensor `out`. All indices fit an int.
#pragma once

#include "base/log.h"
#include "ir/build.h"
#include "mlx/player.h"

typedef struct Metal {
  int device;
  const Options *options;
  const Logger *logger;
  Map texts;  // attributes are compared by address, so equal variants must be one text
} Metal;

typedef struct MetalLaunch {
  // The kernel's name, its inputs' names, and NAME=VALUE for each macro, with spaces between.
  const char *variant;
  int count;
  Node **in;
  Shape shape;
  Sym *groups;
} MetalLaunch;

// Gives the largest difference between `variant` and the decomposition, on samples like `node`.
typedef Node *MetalProbe(Metal *metal, Graph *g, const Node *node, const char *variant);

// Whether kernels can run, and this one agrees with its decomposition. That is tried once in a
// process for each variant and types of operands. If it does not, a warning is logged.
bool metal_trusts(Metal *metal, Graph *g, const Node *node, const char *variant, MetalProbe *probe);
// For probes: numbers from -`size` to `size` in no pattern, and how far two tensors are apart.
Node *metal_sample(Graph *g, DType dtype, Shape shape, double size);
Node *metal_distance(Graph *g, Node *a, Node *b);

Node *metal_launch(Metal *metal, Graph *g, MetalLaunch launch);  // NULL if a tensor is too large
MlxArray *metal_translate(Player *p, const Node *native, MlxArray *const *in);

// Replaces the gated delta rules and selective scans that have a kernel.
void metal_arrange_states(Metal *metal, Graph *g, Region *region);
