// The rules that turn fused nodes into native ones.
#include "metal/lowering.h"

#include "ir/experts.h"
#include "metal/kernel.h"
#include "mlx/native.h"
#include "passes/rewrite.h"

// The sizes of MLX's quantized groups are the powers of two between these.
enum { LEAST_GROUP = 32, MOST_GROUP = 128 };

static bool is_metal_float(DType dtype) { return dtype_accumulator(dtype) == F32; }

static Node *norm(Rewriter *r, Node *node) {
  const Attrs *attrs = &node->attrs;
  if (!is_metal_float(node->dtype)) return NULL;
  Node native = {OP_NATIVE,
                 node->dtype,
                 node->shape,
                 node->count,
                 node->in,
                 .attrs.native = {"layer_norm",
                                  MLX_LAYER_NORM,
                                  {attrs->norm.scaled, attrs->norm.shifted},
                                  attrs->norm.epsilon}};
  if (attrs->norm.centered) return ir_node(r->g, &native);
  native.attrs.native.name = "rms_norm", native.attrs.native.call = MLX_RMS_NORM;
  native.count -= (int)attrs->norm.shifted;
  Node *y = ir_node(r->g, &native);
  return attrs->norm.shifted ? ir_add(r->g, y, node->in[native.count]) : y;
}

static Node *linear(Rewriter *r, Node *node) {
  if (!is_metal_float(node->dtype) || node->count < 3) return NULL;
  Node *rows = ir_flatten(r->g, node->in[0], 0, ir_rank(node) - 1);
  Node native = {OP_NATIVE,
                 node->dtype,
                 SHAPE(ir_dim(r->g, rows, 0), ir_dim(r->g, node, -1)),
                 3,
                 (Node *[]){rows, node->in[1], node->in[2]},
                 .attrs.native = {"addmm", MLX_ADDMM}};
  return ir_reshape(r->g, ir_node(r->g, &native), node->shape);
}

// MLX's weights are q * scale + offset.
static Node *offsets_of(Graph *g, PackedWeight w) {
  if (!w.zeros) return ir_with(g, OP_MUL, w.scales, -(1 << (w.bits - 1)));
  if (w.zeros->dtype != U8) return ir_unary(g, OP_NEG, ir_mul(g, w.zeros, w.scales));
  Node *blocks = ir_iota(g, I32, ir_dim(g, w.scales, -1)), *per_byte = ir_int(g, I32, 8 / w.bits);
  Node *shifts = ir_with(g, OP_MUL, ir_binary(g, OP_REM, blocks, per_byte), (double)w.bits);
  Node *in[] = {w.scales, w.zeros, ir_div(g, blocks, per_byte), ir_cast(g, shifts, U8)};
  return ir_node(g, &(Node){OP_NATIVE, w.scales->dtype, w.scales->shape, COUNT_OF(in), in,
                            .attrs.native = {"packed_offsets", PACKED_OFFSETS, {w.bits}}});
}

static Node *pad_last(Graph *g, Node *x, Sym *size) {
  return ir_pad(g, x, -1, sym_int(g, 0), sym_sub(g, size, ir_dim(g, x, -1)), NULL);
}

// For each group, the parameter of the block in which its field `first` lies.
static Node *by_group(Graph *g, Node *parameter, Sym *groups, int64_t group, int64_t first,
                      int64_t block) {
  if (group == block) return parameter;
  Node *field =
      ir_add(g, ir_mul(g, ir_iota(g, I64, groups), ir_int(g, I64, group)), ir_int(g, I64, first));
  Node *last = ir_sym(g, I64, sym_plus(g, ir_dim(g, parameter, -1), -1));
  return ir_gather(g, parameter,
                   ir_binary(g, OP_MIN, ir_div(g, field, ir_int(g, I64, block)), last), -1);
}

static int64_t group_of(PackedWeight w) {
  int64_t group = MOST_GROUP;
  while (group > LEAST_GROUP && w.block % group) group /= 2;
  return group;
}

// `product` lacks its first four operands and its settings. A block that is no multiple of a group
// changes its scale in the middle of some. The product is then a sum of two, each of which sees one
// half of every group.
static Node *multiply_packed(Graph *g, Node *x, PackedWeight w, Node product) {
  int64_t group = group_of(w), part = w.block % group ? BLOCK_UNIT : group;
  Sym *fields = sym_times(g, ir_dim(g, w.bytes, -1), 8 / w.bits);
  Sym *groups = sym_ceil_div(g, fields, sym_int(g, group)), *depth = sym_times(g, groups, group);
  Node *offsets = offsets_of(g, w), *sum = NULL;
  Node *parts = ir_with(g, OP_AND, ir_iota(g, I32, depth), BLOCK_UNIT);
  x = pad_last(g, x, depth);
  product.attrs.native.settings[0] = group, product.attrs.native.settings[1] = w.bits;
  product.in[1] = pad_last(g, w.bytes, sym_times(g, groups, group * w.bits / 8));
  for (int64_t first = 0; first < group; first += part) {
    product.in[0] = part == group ? x
                                  : ir_select(g, ir_with(g, OP_EQ, parts, (double)first), x,
                                              ir_float(g, x->dtype, 0));
    product.in[2] = by_group(g, w.scales, groups, group, first, w.block);
    product.in[3] = by_group(g, offsets, groups, group, first, w.block);
    sum = sum ? ir_add(g, ir_node(g, &product), sum) : ir_node(g, &product);
  }
  return sum;
}

static Node *packed_linear(Rewriter *r, Node *node) {
  if (!is_metal_float(node->dtype)) return NULL;
  Node *y = multiply_packed(r->g, node->in[0], packed_weight(node),
                            (Node){OP_NATIVE, node->dtype, node->shape, 4, (Node *[4]){0},
                                   .attrs.native = {"quantized_matmul", MLX_QUANTIZED_MATMUL}});
  return packed_bias(node) ? ir_add(r->g, y, packed_bias(node)) : y;
}

// Rows that are no whole groups would need a padded copy of all experts, so those take turns.
static Node *expert_linear(Rewriter *r, Node *node) {
  Graph *g = r->g;
  ExpertLinear p = expert_linear_of_node(node);
  Sym *rows = ir_dim(g, p.x, 0), *depth = ir_dim(g, p.x, 1), *one = sym_int(g, 1);
  if (!is_metal_float(node->dtype) ||
      (p.weight.bits && !guard_is(g, sym_mod(g, depth, sym_int(g, group_of(p.weight))), 0)))
    return NULL;
  Sym *repeats = sym_div(g, ir_dim(g, node, 0), rows);
  Node *x = ir_reshape(g, p.x, SHAPE(rows, one, one, depth));
  Node *experts = ir_reshape(g, ir_cast(g, p.routing.experts, U32), SHAPE(rows, repeats));
  Node product = {OP_NATIVE,
                  node->dtype,
                  SHAPE(rows, repeats, one, ir_dim(g, node, 1)),
                  3,
                  (Node *[]){x, p.weight.bytes, experts, NULL, experts},
                  .attrs.native = {"gather_mm", MLX_GATHER_MM, .number = p.routing.bounds != NULL}};
  if (p.weight.bits) {
    product.count = 5;
    product.attrs.native.name = "gather_qmm", product.attrs.native.call = MLX_GATHER_QMM;
  }
  Node *y = p.weight.bits ? multiply_packed(g, x, p.weight, product) : ir_node(g, &product);
  y = ir_reshape(g, y, node->shape);
  return p.bias ? ir_add(g, y, ir_gather(g, p.bias, p.routing.experts, 0)) : y;
}

static Node *attention(Rewriter *r, Node *node) {
  return is_metal_float(node->dtype) ? native_attention(r->g, node) : NULL;
}

// For a node whose parts have fast paths.
static Node *in_parts(Rewriter *r, Node *node) { return op_info[node->op].decompose(r->g, node); }

static Node *cached_attention(Rewriter *r, Node *node) {
  return metal_cached_attention(r->context, r->g, node);
}

static Node *one_of_several(Rewriter *r, Node *pick) {
  if (pick->in[0]->op == OP_CAUSAL_CONV) return metal_causal_conv(r->context, r->g, pick);
  return pick->in[0]->op == OP_GATED_DELTA ? metal_gated_delta(r->context, r->g, pick) : NULL;
}

static Node *selective_scan(Rewriter *r, Node *node) {
  return metal_selective_scan(r->context, r->g, node);
}

// narrow(reshape(map)) -> reshape(narrow(map)), so that the cast joins the elementwise group. A
// rotary embedding is then one kernel; MLX's own cannot take a model's tables.
static Node *narrow_early(Rewriter *r, Node *cast) {
  const Node *view = cast->in[0];
  if (!dtype_is_half(cast->dtype) || view->op != OP_RESHAPE || view->dtype != F32 ||
      op_info[view->in[0]->op].class != CLASS_MAP)
    return NULL;
  return ir_reshape(r->g, ir_cast(r->g, view->in[0], cast->dtype), cast->shape);
}

void native_arrange(Graph *g, Region *region, int device, const Options *options,
                    const Logger *logger) {
  static const Rule rules[] = {{OP_NORM, norm},
                               {OP_LINEAR, linear},
                               {OP_PACKED_LINEAR, packed_linear},
                               {OP_EXPERT_LINEAR, expert_linear},
                               {OP_ATTENTION, attention},
                               {OP_CACHED_ATTENTION, cached_attention},
                               {OP_CACHED_ATTENTION, in_parts},
                               {OP_EXPERT_LINEAR, in_parts},
                               {OP_EXPERT_SWIGLU, in_parts},
                               {OP_PICK, one_of_several},
                               {OP_SELECTIVE_SCAN, selective_scan},
                               {OP_CAST, narrow_early},
                               {0}};
  if (!native_is_on(device, options)) return;
  rewrite(g, region, rules, &(Metal){device, options, logger});
  region_verify(g, region);
}
