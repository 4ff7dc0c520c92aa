// Metal kernels of our own, for the fused nodes that MLX lacks. Each is the body of a function in
// kernels/NAME.metal, whose signature MLX writes. It reads dense inputs, and fills the tensor
// `out`. All indices fit an int.
#pragma once

#include "base/log.h"
#include "ir/build.h"
#include "mlx/tape.h"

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
  Sym *groups;      // threadgroups
  int simd_groups;  // in each
  DType dtype;
  int unscattered;  // a bit set of the inputs that it may read as they were before their OP_SCATTER
} MetalLaunch;

// Gives the `metal_distance` between `variant` and the decomposition, on samples like `node`.
typedef Node *MetalProbe(Metal *metal, Graph *g, const Node *node, const char *variant);

// Whether kernels can run, and this one agrees with its decomposition. That is tried once in a
// process for each variant and types of operands. If it does not, a warning is logged.
bool metal_trusts(Metal *metal, Graph *g, const Node *node, const char *variant, MetalProbe *probe);
// For probes: numbers from -`size` to `size` in no pattern, and how far two tensors are apart, in
// units of what their type allows.
Node *metal_sample(Graph *g, DType dtype, Shape shape, double size);
Node *metal_distance(Graph *g, Node *a, Node *b);

Node *metal_launch(Metal *metal, Graph *g, MetalLaunch launch);  // NULL if a tensor is too large
const char *metal_type(DType dtype);  // of a float that Metal has; else NULL
// Inputs of int and of float.
Node *metal_sizes(Graph *g, Sym **sizes, int count);
Node *metal_numbers(Graph *g, double first, double second);
// MLX copies a cache to scatter into it, so this lets kernels and gathers read round the scatter.
// It comes last, so that the runtime sees a cache with one user.
void metal_skip_scatters(Graph *g, Region *region);

// These give NULL where there is no kernel.
Node *metal_cached_attention(Metal *metal, Graph *g, Node *node);
Node *metal_causal_conv(Metal *metal, Graph *g, Node *pick);
Node *metal_gated_delta(Metal *metal, Graph *g, Node *pick);
Node *metal_selective_scan(Metal *metal, Graph *g, Node *node);
