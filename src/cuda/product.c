#include "cuda/product.h"

#include "cuda/folding.h"
#include "cuda/pairs.h"

// Split operands cost about as much accuracy as 64 roundings of a plain sum.
enum { LEAST_EXACT_DEPTH = 32 };

Product product_of(Graph *g, const Node *node) {
  int rank = ir_rank(node), batch_axes = node->op == OP_MATMUL ? rank - 2 : 0;
  return (Product){shape_product(g, &node->shape, 0, batch_axes),
                   shape_product(g, &node->shape, batch_axes, rank - 1), ir_dim(g, node, -1),
                   ir_dim(g, node->in[0], -1)};
}

bool product_is_exact(const Target *target, const Node *node) {
  return node->dtype == F32 && target->options->precision == PRECISION_EXACT;
}

bool product_suits_tensor_cores(const Target *target, Graph *g, const Node *node) {
  if (product_is_exact(target, node))
    return !guard_less(g, ir_dim(g, node->in[0], -1), sym_int(g, LEAST_EXACT_DEPTH));
  return node->op == OP_INTEGER_LINEAR || dtype_accumulator(node->dtype) == F32;
}

bool linear_is_aligned(const Target *target, Graph *g, Node *node) {
  Node *weight = node->in[1];
  return sym_exact_div(g, ir_dim(g, weight, 1), sym_int(g, 16 / dtype_size(weight->dtype))) &&
         product_suits_tensor_cores(target, g, node);
}

void define_exactness(Kernel *k) {
  double unit = pair_unit(k->g, k->node);
  kernel_define(k, "EXACT", "%d", product_is_exact(k->target, k->node));
  kernel_define(k, "PAIRED", "%d", unit != 0);
  if (unit) kernel_float(k, "PAIR_UNIT", unit);
  if (!unit) kernel_define(k, "PAIR_UNIT", "1.f");
}

int define_product(Kernel *k, int most_lanes) {
  Node *node = k->node;
  Product p = product_of(k->g, node);
  int lanes = kernel_lanes(k, p.columns, most_lanes);
  kernel_type(k, "T", node->in[0]->dtype);
  kernel_type(k, "W", node->in[1]->dtype);
  kernel_size(k, "M", p.rows);
  kernel_size(k, "N", p.columns);
  kernel_size(k, "K", p.depth);
  define_exactness(k);
  kernel_define(k, "LANES", "%d", lanes);
  if (node->count > 2) kernel_reader(k, "read_bias", node->in[2], SHAPE(p.columns), lanes);
  if (node->count == 2) kernel_define(k, "read_bias(...)", "(void)0");
  return lanes;
}

void define_linear(Kernel *k, int most_lanes) {
  Node *node = k->node;
  Product p = product_of(k->g, node);
  int lanes = define_product(k, most_lanes);
  kernel_define(k, "CONSTANT_WEIGHTS", "%d",
                kernel_is_constant(k, node->in[1]) &&
                    (node->count < 3 || kernel_is_constant(k, node->in[2])));
  kernel_input(k, "INPUT", stored_rows(node->in[0]));
  kernel_input(k, "WEIGHT", node->in[1]);
  define_epilogue(k, SHAPE(p.rows, p.columns), lanes);
}
