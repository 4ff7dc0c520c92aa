// The causal convolution and its next state in one kernel.
//
// Floor: one read and one write of the tensor; for one token, one launch and one trip to L2.
#include "ir/causal_conv.h"

#include "cuda/sequences.h"

enum { THREADS = 128, RUN = 16, MOST_REACH = 12 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target;
  return node->in[0]->dtype != F64 &&
         guard_value(g, ir_dim(g, node->in[CAUSAL_STATE_OPERAND], 2)) <= MOST_REACH;
}

static void build_causal_conv(Kernel *k) {
  Graph *g = k->g;
  CausalConv c = causal_conv_of_node(k->node);
  Sym *channels = ir_dim(g, c.x, 2);
  int lanes = kernel_lanes(k, channels, 4);
  Sym *groups = sym_div(g, channels, sym_int(g, lanes));
  Sequences sequences = {ir_dim(g, c.x, 0), ir_dim(g, c.x, 1), c.bounds};
  kernel_sequences(k, &sequences);
  kernel_type(k, "T", c.x->dtype);
  kernel_size(k, "GROUPS", groups);
  kernel_define(k, "THREADS", "%d", THREADS);
  kernel_define(k, "RUN", "%d", RUN);
  kernel_define(k, "LANES", "%d", lanes);
  kernel_define(k, "TAPS", "%d", (int)guard_value(g, ir_dim(g, c.weight, 0)));
  kernel_define(k, "DILATION", "%d", (int)c.dilation);
  kernel_define(k, "ACTIVATES", "%d", c.activates);
  kernel_define(k, "CONSTANT_TAPS", "%d",
                kernel_is_constant(k, c.weight) &&
                    (kernel_is_constant(k, c.bias) || ir_is_number(c.bias, 0)));
  kernel_reader(k, "read_x", c.x, SHAPE(shape_product(g, &c.x->shape, 0, 2), channels), lanes);
  kernel_reader(k, "read_weight", c.weight, c.weight->shape, lanes);
  kernel_reader(k, "read_bias", c.bias, c.bias->shape, lanes);
  kernel_reader(k, "read_state", c.state,
                SHAPE(ir_dim(g, c.state, 0), shape_product(g, &c.state->shape, 1, 3)), lanes);
  kernel_result(k, "OUTPUT", CAUSAL_OUTPUT, c.x->dtype, c.x->shape);
  kernel_result(k, "NEW_STATE", CAUSAL_STATE, c.x->dtype, c.state->shape);
  Sym *blocks =
      sym_mul(g, sequence_slots(g, &sequences, RUN), sym_ceil_div(g, groups, sym_int(g, THREADS)));
  kernel_variant(k, (Variant){.name = "causal_conv", .grid = {blocks}, .threads = THREADS});
}

const KernelOp causal_conv_kernels[] = {
    {OP_CAUSAL_CONV, accepts, build_causal_conv, .in_memory = 1 << 4},
    {0},
};
