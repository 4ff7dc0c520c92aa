// Norms and products, and the playing of all native nodes.
#include "mlx/native.h"

#include "ir/packed.h"
#include "metal/kernel.h"
#include "mlx/player.h"
#include "passes/rewrite.h"

// The sizes of MLX's quantized groups are the powers of two between these.
enum { LEAST_GROUP = 32, MOST_GROUP = 128 };

// (scales, packed zero points, the byte of each block, its shift): -zero * scale. It is one node
// because its steps are much larger than the zero points, and would not be hoisted.
enum { PACKED_OFFSETS = -1 };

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
  Node *blocks = ir_iota(g, I32, ir_dim(g, w.scales, 1)), *per_byte = ir_int(g, I32, 8 / w.bits);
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
  Node *last = ir_sym(g, I64, sym_plus(g, ir_dim(g, parameter, 1), -1));
  return ir_gather(g, parameter,
                   ir_binary(g, OP_MIN, ir_div(g, field, ir_int(g, I64, block)), last), 1);
}

// A block that is no multiple of a group changes its scale in the middle of some. The product is
// then a sum of two, each of which sees one half of every group.
static Node *packed_linear(Rewriter *r, Node *node) {
  Graph *g = r->g;
  if (!is_metal_float(node->dtype)) return NULL;
  PackedWeight w = packed_weight(node);
  int64_t group = MOST_GROUP;
  while (group > LEAST_GROUP && w.block % group) group /= 2;
  Sym *groups = sym_ceil_div(g, sym_times(g, ir_dim(g, w.scales, 1), w.block), sym_int(g, group));
  Sym *depth = sym_times(g, groups, group);
  Node *x = pad_last(g, node->in[0], depth), *offsets = offsets_of(g, w), *sum = packed_bias(node);
  Node *bytes = pad_last(g, w.bytes, sym_times(g, groups, group * w.bits / 8));
  int64_t part = w.block % group ? BLOCK_UNIT : group;
  Node *parts = ir_with(g, OP_AND, ir_iota(g, I32, depth), BLOCK_UNIT);
  for (int64_t first = 0; first < group; first += part) {
    Node *seen = part == group ? x
                               : ir_select(g, ir_with(g, OP_EQ, parts, (double)first), x,
                                           ir_float(g, x->dtype, 0));
    Node *in[] = {seen, bytes, by_group(g, w.scales, groups, group, first, w.block),
                  by_group(g, offsets, groups, group, first, w.block)};
    Node *product = ir_node(
        g, &(Node){OP_NATIVE, node->dtype, node->shape, COUNT_OF(in), in,
                   .attrs.native = {"quantized_matmul", MLX_QUANTIZED_MATMUL, {group, w.bits}}});
    sum = sum ? ir_add(g, product, sum) : product;
  }
  return sum;
}

static Node *attention(Rewriter *r, Node *node) {
  return is_metal_float(node->dtype) ? native_attention(r->g, node) : NULL;
}

static Node *cached_attention(Rewriter *r, Node *node) {
  return op_info[node->op].decompose(r->g, node);
}

void native_arrange(Graph *g, Region *region, int device, const Options *options,
                    const Logger *logger) {
  static const Rule rules[] = {{OP_NORM, norm},
                               {OP_LINEAR, linear},
                               {OP_PACKED_LINEAR, packed_linear},
                               {OP_CACHED_ATTENTION, cached_attention},
                               {OP_ATTENTION, attention},
                               {0}};
  if (!native_is_on(device, options)) return;
  rewrite(g, region, rules, NULL);
  metal_arrange_states(&(Metal){device, options, logger}, g, region);
  region_verify(g, region);
}

// ---- Playing

static MlxArray *call2(Player *p, MlxCall call, MlxArray *a, MlxArray *b) {
  call.count = 2, call.in = (MlxArray *[]){a, b};
  return player_call(p, call);
}

static MlxArray *packed_offsets(Player *p, const Node *node, MlxArray *const *in) {
  MlxArray *ones = player_number(p, U8, (1 << node->attrs.native.settings[0]) - 1);
  MlxArray *bytes = call2(p, (MlxCall){OP_GATHER, .axis = 1}, in[1], in[2]);
  MlxArray *shifted = call2(p, (MlxCall){OP_SHR}, bytes, in[3]);
  MlxArray *zeros = call2(p, (MlxCall){OP_AND, .dtype = node->dtype}, shifted, ones);
  MlxArray *product = call2(p, (MlxCall){OP_MUL}, zeros, in[0]);
  return player_call(p, (MlxCall){OP_NEG, .count = 1, .in = &product});
}

static MlxArray *operand(Player *p, const Node *node, int index, MlxArray *x) {
  int call = (int)node->attrs.native.call;
  MlxCall on_x = {.count = 1, .in = &x};
  if (call == MLX_PROGRAM) {
    // MLX traces a program once for each rank, so the shapes may differ in nothing else.
    if (!ir_rank(node->in[index]) || shape_same(&node->in[index]->shape, &node->shape)) return x;
    on_x.op = OP_BROADCAST, on_x.shape = player_shape(p, node);
  } else if (p->run->device == MLX_AS_METAL && dtype_is_half(node->in[index]->dtype)) {
    on_x.op = OP_CAST, on_x.dtype = F32;  // as Metal's kernels do inside, and the CPU's do not
  } else if (index && (call == MLX_LAYER_NORM || call == MLX_RMS_NORM)) {
    on_x.op = MLX_CONTIGUOUS;  // their stride is unsigned
  } else {
    return x;
  }
  return player_call(p, on_x);
}

MlxArray *native_translate(Player *p, const Node *node, MlxArray *const *in) {
  const Attrs *attrs = &node->attrs;
  if (attrs->native.call == PACKED_OFFSETS) return packed_offsets(p, node, in);
  if (attrs->native.call == MLX_KERNEL) return metal_translate(p, node, in);
  MlxArray *operands[METAL_KERNEL_ARGUMENTS];
  for (int i = 0; i < node->count; i++) operands[i] = operand(p, node, i, in[i]);
  return player_call(
      p,
      (MlxCall){(int)attrs->native.call, .count = node->count, .in = operands, .dtype = node->dtype,
                .settings = {(int)attrs->native.settings[0], (int)attrs->native.settings[1]},
                .number = (float)attrs->native.number, .program = attrs->native.name});
}
