#include "mlx/capabilities.h"

#include "ir/build.h"

const MlxCapabilities *mlx_capabilities(int device) {
  static const MlxCapabilities cpu = {FLOAT64_NATIVE, .wide_scatter = true};
  static const MlxCapabilities metal = {
      FLOAT64_ON_CPU_STREAM, .half_products = true,  .atomic_scatter = true,
      .fast_paths = true,    .whole_segments = true, .kernel_arguments = METAL_KERNEL_ARGUMENTS};
  static const MlxCapabilities cuda = {FLOAT64_NONE, .half_products = true};
  return device == MLX_CPU ? &cpu : device == MLX_AS_METAL || device == MLX_METAL ? &metal : &cuda;
}

bool mlx_has_scatter(const MlxCapabilities *can, const Node *scatter) {
  if (scatter->dtype == I64 || scatter->dtype == U64) return can->wide_scatter;
  return !can->atomic_scatter || dtype_accumulator(scatter->dtype) != F32 ||
         scatter->attrs.scatter.combine == SCATTER_REPLACE;
}

// With groups or dilation MLX's CPU code takes plain loops: 629 ms against 11 ms for 128 channels
// of 4,000 samples and 7 dilated taps. A depthwise image gains too little for the memory of its
// windows.
static bool is_faster_as_product(const Node *conv) {
  const Shape *weight = &conv->in[1]->shape;
  if (conv->attrs.conv.groups > 1)
    return weight->rank == 3 || !sym_is(weight->dim[weight->rank - 1], 1);
  for (int i = 0; i < weight->rank - 2; i++)
    if (conv->attrs.conv.dilation[i] > 1) return true;
  return false;
}

bool mlx_keeps(const Node *node, int device) {
  if (node->dtype == F64 && mlx_capabilities(device)->float64 == FLOAT64_NONE) return false;
  switch (node->op) {
    case OP_MATMUL:
    case OP_SOFTMAX: return dtype_is_float(node->dtype);
    case OP_CONV:
      if (device == MLX_CPU && is_faster_as_product(node)) return false;
      return dtype_accumulator(node->dtype) == F32 &&
             (ir_rank(node) < 5 || node->attrs.conv.groups == 1);
    default: return false;
  }
}

bool mlx_can_play(Graph *g, const Region *region, int device) {
  if (mlx_capabilities(device)->float64 != FLOAT64_NONE) return true;
  NodeList order = region_order(g, region);
  FOR_EACH (node, order) {
    const Region *body = node_region(*node);
    if ((*node)->dtype == F64 || (body && !mlx_can_play(g, body, device))) return false;
  }
  return true;
}
