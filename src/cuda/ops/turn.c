// Transposes by tiles. What leads up to one is computed in the order of its operand, and what
// follows in the order of its result.
//
// Floor: one read and one write of the tensor.
#include "cuda/turn.h"

#include "cuda/native.h"

enum { THREADS = 256, TILE_SIDE = 64, LEAST_SIDE = 16, LEAST_ELEMENTS = 1 << 15 };

// The transpose's result is [outer, across, down], and `source` that as [outer, down, across].
typedef struct {
  Node *source;  // NULL if tiles do not pay
  Sym *outer, *across, *down;
} Turn;

static bool is_always_below(const Sym *size, int64_t limit) {
  return sym_resolve(size)->highest < limit;
}

static Turn turn_of(Graph *g, Node *node) {
  if (node->op != OP_TRANSPOSE) return (Turn){0};
  const int64_t *perm = node->attrs.transpose.perm;
  int rank = ir_rank(node), dense = rank - 1, last = 0;
  while (dense && sym_is(node->in[0]->shape.dim[dense], 1)) dense--;
  while (perm[last] != dense) last++;
  int first = last;
  while (first && perm[first - 1] == perm[first] - 1) first--;
  while (last + 1 < rank && perm[last + 1] == perm[last] + 1) last++;
  Turn turn = {NULL, shape_product(g, &node->shape, 0, first),
               shape_product(g, &node->shape, first, last + 1),
               shape_product(g, &node->shape, last + 1, rank)};
  if (is_always_below(turn.across, LEAST_SIDE) || is_always_below(turn.down, LEAST_SIDE) ||
      is_always_below(ir_size(g, node), LEAST_ELEMENTS))
    return turn;
  turn.source = node;
  for (int i = first; i <= last; i++) turn.source = ir_move_axis(g, turn.source, first, -1);
  return turn;
}

bool is_plain_turn(Graph *g, Node *node) {
  return node->op == OP_TRANSPOSE && turn_of(g, node).source == node->in[0];
}

static void build_turn(Kernel *k, Turn turn) {
  Graph *g = k->g;
  DType dtype = turn.source->dtype;
  int most_lanes = dtype_size(dtype) < 4 ? 8 : 4;
  int across = dtype_size(dtype) < 4 && !is_always_below(turn.across, 33) ? TILE_SIDE : 32;
  int read_lanes = kernel_lanes(k, turn.across, most_lanes),
      write_lanes = kernel_lanes(k, turn.down, dtype_size(k->root->dtype) < 4 ? 8 : 4);
  kernel_type(k, "T", dtype);
  kernel_size(k, "ACROSS", turn.across);
  kernel_size(k, "DOWN", turn.down);
  kernel_reader(k, "read", turn.source, SHAPE(turn.outer, turn.down, turn.across), read_lanes);
  kernel_writer(k, "write", SHAPE(turn.outer, turn.across, turn.down), write_lanes);
  const char *defines =
      arena_format(g->arena,
                   "constexpr int THREADS = %d, TILE_ACROSS = %d, TILE_DOWN = %d, "
                   "READ_LANES = %d, WRITE_LANES = %d;\n",
                   THREADS, across, TILE_SIDE, read_lanes, write_lanes);
  Sym *tiles = sym_mul(g, sym_ceil_div(g, turn.across, sym_int(g, across)),
                       sym_ceil_div(g, turn.down, sym_int(g, TILE_SIDE)));
  kernel_variant(k, (Variant){NULL, "turn", defines, {sym_mul(g, turn.outer, tiles)}, THREADS});
}

// ---- In place of a map

typedef struct {
  Kernel *k;
  Map reached[2];  // the nodes that are asked for other elements, and for the root's own
  Node *transpose;
} Search;

static void search(Search *s, Node *node, bool in_step) {
  Kernel *k = s->k;
  void **seen = map_slot(k->g->arena, &s->reached[in_step], &node->id, sizeof node->id);
  if (*seen || (is_stored(k->s, node) && !(node == k->root && k->computes_root))) return;
  *seen = node;
  if (in_step && !s->transpose) {
    Node *source = turn_of(k->g, node).source;
    // Another transpose of the operand may be stored, but only later.
    if (source && (source == node->in[0] || !is_stored(k->s, source))) s->transpose = node;
  }
  in_step &= op_info[node->op].class == CLASS_MAP || node->op == OP_RESHAPE;
  for (int i = 0; i < node->count; i++)
    search(s, node->in[i], in_step && sym_same(ir_size(k->g, node), ir_size(k->g, node->in[i])));
}

bool build_turning_map(Kernel *k) {
  Search s = {k};
  if (!k->anchor) search(&s, k->root, true);
  if (!s.transpose || map_get(&s.reached[false], &s.transpose->id, sizeof s.transpose->id))
    return false;
  k->anchor = s.transpose;
  build_turn(k, turn_of(k->g, s.transpose));
  return true;
}

// ---- As a node

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target, (void)g;
  return node->attrs.native.name == NATIVE_TURN;
}

static void build_stored_turn(Kernel *k) {
  Graph *g = k->g;
  Node *x = k->node->in[0];
  Shape lines = lines_along(g, x, (int)k->node->attrs.native.settings[0]);
  build_turn(k, (Turn){x, lines.dim[0], lines.dim[2], lines.dim[1]});
}

const KernelOp turn_kernels[] = {
    {OP_NATIVE, accepts, build_stored_turn, .has_epilogue = true},
    {0},
};
