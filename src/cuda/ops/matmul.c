// Matrix products of any type, layout and alignment: what no kernel for linear layers takes. Views
// of the operands are read in place.
//
// Floor: the arithmetic, or one pass over the operands and the result.
#include "cuda/product.h"
#include "ir/quantized.h"

// An operand as [batches, outer, inner], where the inner axis is the one that is dense in memory.
typedef struct {
  Node *node;
  Shape extents;
  bool is_across;  // the depth is the outer axis
} Matrices;

typedef struct {
  int rows, columns, row_warps, column_warps;
} Tile;

static bool is_transposed(Kernel *k, const Node *x) {
  while (x->op == OP_RESHAPE && !is_stored(k->s, x) && ir_rank(x->in[0]) >= 2 &&
         sym_same(ir_dim(k->g, x, -1), ir_dim(k->g, x->in[0], -1)) &&
         sym_same(ir_dim(k->g, x, -2), ir_dim(k->g, x->in[0], -2)))
    x = x->in[0];
  return x->op == OP_TRANSPOSE && !is_stored(k->s, x) &&
         x->attrs.transpose.perm[ir_rank(x) - 2] == ir_rank(x) - 1;
}

static Matrices operand_matrices(Kernel *k, const Product *p, int side) {
  Graph *g = k->g;
  Node *x = k->node->in[side];
  if (k->node->op != OP_MATMUL)
    return (Matrices){x, SHAPE(p->batches, side ? p->columns : p->rows, p->depth)};
  bool turned = is_transposed(k, x);
  if (turned) x = ir_move_axis(g, x, -1, -2);
  Sym *batches = shape_product(g, &x->shape, 0, ir_rank(x) - 2);
  return (Matrices){x, SHAPE(batches, ir_dim(g, x, -2), ir_dim(g, x, -1)), turned != side};
}

// An expression for which of an operand's matrices the result's matrix `batch` takes.
static const char *batch_text(Kernel *k, const Node *x) {
  const Node *node = k->node;
  int axes = node->op == OP_MATMUL ? ir_rank(node) - 2 : 0;
  bool is_whole = true;
  for (int i = 0; i < axes; i++) is_whole &= sym_same(x->shape.dim[i], node->shape.dim[i]);
  const char *text = is_whole ? "batch" : "0";
  for (int i = 0; !is_whole && i < axes; i++) {
    if (sym_is(x->shape.dim[i], 1)) continue;
    const char *size = kernel_word(k, number_operand(x->shape.dim[i]));
    const char *step =
        kernel_word(k, number_operand(shape_product(k->g, &node->shape, i + 1, axes)));
    text = arena_format(k->g->arena, "(%s * (Index)%s + batch / (Index)%s %% (Index)%s)", text,
                        size, step, size);
  }
  return text;
}

// Whether `x` holds bytes less their zero point, which float16 holds exactly.
static bool is_centered_bytes(Graph *g, Node *x) {
  while (op_info[x->op].class == CLASS_VIEW) x = x->in[0];
  return match_centered(g, x, &(Quantized){0});
}

static bool multiplies_bytes(Graph *g, const Node *node) {
  return node->count == 2 && is_centered_bytes(g, node->in[0]) && is_centered_bytes(g, node->in[1]);
}

// Defines what kernels/matmul.cuh needs and the epilogue, and with `in_runs` wide readers too.
static void define_operands(Kernel *k, const Product *p, bool in_runs) {
  static const struct {
    const char *batch, *across, *run, *element, *reader;
  } names[] = {{"LEFT_BATCH(batch)", "LEFT_ACROSS", "LEFT_RUN", "left_element", "read_left"},
               {"RIGHT_BATCH(batch)", "RIGHT_ACROSS", "RIGHT_RUN", "right_element", "read_right"}};
  int lanes = define_product(k, !in_runs ? 1 : dtype_size(k->root->dtype) < 4 ? 8 : 4);
  bool is_narrowed = multiplies_bytes(k->g, k->node);
  kernel_define(k, "IS_NARROWED", "%d", is_narrowed);
  for (int side = 0; side < 2; side++) {
    Matrices x = operand_matrices(k, p, side);
    kernel_define(k, names[side].batch, "%s", batch_text(k, x.node));
    kernel_define(k, names[side].across, "%d", x.is_across);
    kernel_reader(k, names[side].element, x.node, x.extents, 1);
    if (!in_runs) continue;
    int run = kernel_lanes(k, x.extents.dim[2], is_narrowed ? 8 : 16 / dtype_size(x.node->dtype));
    kernel_define(k, names[side].run, "%d", run);
    kernel_reader(k, names[side].reader, x.node, x.extents, run);
  }
  kernel_writer(k, "write", SHAPE(p->batches, p->rows, p->columns), lanes);
}

static Sym *tile_count(Graph *g, const Product *p, int rows, int columns) {
  return sym_mul(g, p->batches,
                 sym_mul(g, sym_ceil_div(g, p->rows, sym_int(g, rows)),
                         sym_ceil_div(g, p->columns, sym_int(g, columns))));
}

static void add_tensor_variant(Kernel *k, const Product *p, Tile tile, Sym *condition) {
  const char *defines = arena_format(
      k->g->arena, "constexpr int TILE_M = %d, TILE_N = %d, WARPS_M = %d, WARPS_N = %d;\n",
      tile.rows, tile.columns, tile.row_warps, tile.column_warps);
  kernel_variant(k, (Variant){condition,
                              "matmul_tensor",
                              defines,
                              {tile_count(k->g, p, tile.rows, tile.columns)},
                              32 * tile.row_warps * tile.column_warps});
}

static void build_matmul(Kernel *k) {
  Graph *g = k->g;
  Product p = product_of(g, k->node);
  bool on_tensor_cores =
      multiplies_bytes(g, k->node) || product_suits_tensor_cores(k->target, g, k->node);
  define_operands(k, &p, on_tensor_cores);
  if (!on_tensor_cores) {
    kernel_variant(k, (Variant){.name = "matmul", .grid = {tile_count(g, &p, 64, 64)}, 256});
    return;
  }
  // Large tiles pay where they fill the GPU and are mostly full.
  if (dtype_is_half(k->node->dtype)) {
    Sym *fills =
        sym_less(g, sym_int(g, k->target->gpu->multiprocessors), tile_count(g, &p, 128, 128));
    Sym *is_wide = sym_less(g, sym_int(g, 96), sym_min(g, p.rows, p.columns));
    add_tensor_variant(k, &p, (Tile){128, 128, 2, 4}, sym_mul(g, fills, is_wide));
  }
  add_tensor_variant(k, &p, (Tile){64, 64, 2, k->node->dtype == F32 ? 4 : 2}, NULL);
}

const KernelOp matmul_kernels[] = {
    {OP_MATMUL, NULL, build_matmul, .read_often = 3, .has_epilogue = true},
    {OP_LINEAR, NULL, build_matmul, .read_often = 7, .has_epilogue = true},
    {OP_INTEGER_LINEAR, NULL, build_matmul, .read_often = 3, .has_epilogue = true},
    {0},
};
