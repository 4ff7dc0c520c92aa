// Keeps a convolutional network channels last. Each convolution arrives between two transposes; the
// one behind it sinks through what follows, until it meets its inverse before the next.
#include "passes/passes.h"
#include "passes/rewrite.h"

// The context of the rules: the transposes that sinking has put on other operands. They stay.
static void **mark_of(Rewriter *r, const Node *node) {
  return map_slot(r->g->arena, r->context, &node->id, sizeof node->id);
}

static bool is_sinking(Rewriter *r, const Node *node) {
  return node->op == OP_TRANSPOSE && !*mark_of(r, node);
}

static const int64_t *perm_of(const Node *transpose) { return transpose->attrs.transpose.perm; }

static int long_axes(const Node *x) {
  int count = 0;
  for (int i = 0; i < ir_rank(x); i++) count += !sym_is(x->shape.dim[i], 1);
  return count;
}

// Whether the transpose moves axes of size 1 alone.
static bool keeps_order(const Node *transpose) {
  int64_t last = -1;
  for (int i = 0; i < ir_rank(transpose); i++) {
    if (sym_is(transpose->shape.dim[i], 1)) continue;
    if (perm_of(transpose)[i] < last) return false;
    last = perm_of(transpose)[i];
  }
  return true;
}

// What `transpose` would turn into `x`.
static Node *untransposed(Rewriter *r, Node *x, const Node *transpose) {
  if (!ir_rank(x)) return x;
  int64_t inverse[MAX_RANK] = {0};
  for (int i = 0; i < ir_rank(transpose); i++) inverse[perm_of(transpose)[i]] = i;
  Node *source = ir_transpose(r->g, ir_with_rank(r->g, x, ir_rank(transpose)), inverse);
  if (source->op != OP_TRANSPOSE) return source;
  if (keeps_order(source)) return ir_reshape(r->g, source->in[0], source->shape);
  *mark_of(r, source) = source;
  return source;
}

// `node`, with its axes in the order that they have in the operand of `transpose`.
static Node below(const Node *node, const Node *transpose) {
  Node proto = *node;
  for (int i = 0; i < ir_rank(node); i++)
    proto.shape.dim[perm_of(transpose)[i]] = node->shape.dim[i];
  return proto;
}

// The operand whose layout the node takes: a transpose that is as wide as any other operand. Unless
// it brings the channels forward, the other wide ones must be transposes too.
static Node *leading_operand(Rewriter *r, const Node *node) {
  int widest = 0;
  for (int i = 0; i < node->count; i++) widest = (int)max64(widest, long_axes(node->in[i]));
  Node *leader = NULL;
  bool unanimous = true;
  for (int i = 0; i < node->count; i++) {
    Node *operand = node->in[i];
    if (long_axes(operand) < widest) continue;
    if (!is_sinking(r, operand) || ir_rank(operand) != ir_rank(node)) {
      unanimous = false;
    } else if (perm_of(operand)[1] == ir_rank(node) - 1) {
      return operand;
    } else if (!leader) {
      leader = operand;
    }
  }
  return unanimous ? leader : NULL;
}

// f(transpose(x), y) -> transpose(f(x, untransposed(y))), where f is elementwise or concatenates
static Node *sink_through_operands(Rewriter *r, Node *node) {
  if (op_info[node->op].class != CLASS_MAP && node->op != OP_CONCAT) return NULL;
  Node *leader = leading_operand(r, node);
  if (!leader) return NULL;
  Node proto = below(node, leader);
  proto.in = NEW(r->g->arena, Node *, node->count);
  for (int i = 0; i < node->count; i++) proto.in[i] = untransposed(r, node->in[i], leader);
  if (node->op == OP_CONCAT) proto.attrs.concat.axis = perm_of(leader)[node->attrs.concat.axis];
  return ir_transpose(r->g, ir_node(r->g, &proto), perm_of(leader));
}

// f(transpose(x)) -> transpose(f(x)), where f keeps each axis in its place
static Node *sink_through_axes(Rewriter *r, Node *node) {
  Node *x = node->in[0];
  if (!is_sinking(r, x) || ir_rank(x) != ir_rank(node)) return NULL;
  const int64_t *perm = perm_of(x);
  Node proto = below(node, x);
  proto.in = (Node *[]){x->in[0], node->in[node->count - 1]};
  if (node->op == OP_REDUCE) proto.attrs.reduce.axes = 0;
  if (node->op == OP_ARGMAX) proto.attrs.argmax.axis = perm[node->attrs.argmax.axis];
  for (int i = 0; i < ir_rank(node); i++) {
    if (node->op == OP_PAD) proto.attrs.pad.before[perm[i]] = node->attrs.pad.before[i];
    if (node->op == OP_REDUCE && node->attrs.reduce.axes >> i & 1)
      proto.attrs.reduce.axes |= axis_bit((int)perm[i]);
    if (node->op != OP_SLICE) continue;
    proto.attrs.slice.start[perm[i]] = node->attrs.slice.start[i];
    proto.attrs.slice.step[perm[i]] = node->attrs.slice.step[i];
  }
  return ir_transpose(r->g, ir_node(r->g, &proto), perm);
}

// `y` has `count` axes in place of the one that is `axis` of `transpose`. Transposes it likewise.
static Node *transpose_split(Graph *g, Node *y, const Node *transpose, int64_t axis, int count) {
  const int64_t *perm = perm_of(transpose);
  int64_t split[MAX_RANK] = {0}, *next = split;
  for (int i = 0; i < ir_rank(transpose); i++)
    for (int part = 0; part < (i == axis ? count : 1); part++)
      *next++ = perm[i] + part + (perm[i] > perm[axis] ? count - 1 : 0);
  return ir_transpose(g, y, split);
}

// windows(transpose(x)) -> transpose(windows(x))
static Node *sink_through_windows(Rewriter *r, Node *node) {
  Node *x = node->in[0];
  if (!is_sinking(r, x)) return NULL;
  int64_t axis = node->attrs.windows.axis;
  Node *y =
      ir_windows(r->g, x->in[0], perm_of(x)[axis], node->shape.dim[axis], node->shape.dim[axis + 1],
                 node->attrs.windows.stride, node->attrs.windows.dilation);
  return transpose_split(r->g, y, x, axis, 2);
}

// gather(transpose(x), indices) -> transpose(gather(x, indices))
static Node *sink_through_gather(Rewriter *r, Node *node) {
  Node *x = node->in[0], *indices = node->in[1];
  if (!is_sinking(r, x)) return NULL;
  int64_t axis = node->attrs.gather.axis;
  return transpose_split(r->g, ir_gather(r->g, x->in[0], indices, perm_of(x)[axis]), x, axis,
                         ir_rank(indices));
}

// The ends of the shortest runs of axes, from `*from_end` and `*to_end`, with as many elements.
static bool match_runs(Graph *g, const Shape *from, const Shape *to, int *from_end, int *to_end) {
  for (int i = *from_end + 1; i <= from->rank; i++)
    for (int j = *to_end + 1; j <= to->rank; j++)
      if (sym_same(shape_product(g, from, *from_end, i), shape_product(g, to, *to_end, j))) {
        *from_end = i, *to_end = j;
        return true;
      }
  return false;
}

// For each axis of a reshaped transpose, the first axis of the operand that its elements come from.
// False unless axes that are joined were neighbours there. Axes of size 1 are left at -1.
static bool find_sources(Graph *g, const Node *reshape, int64_t *out_sources) {
  const Node *x = reshape->in[0];
  int64_t places[MAX_RANK] = {0};  // among the operand's long axes
  for (int i = 1; i < ir_rank(x); i++)
    places[i] = places[i - 1] + !sym_is(x->in[0]->shape.dim[i - 1], 1);
  for (int from = 0, to = 0; to < ir_rank(reshape);) {
    if (sym_is(reshape->shape.dim[to], 1)) {
      out_sources[to++] = -1;
      continue;
    }
    while (from < ir_rank(x) && sym_is(x->shape.dim[from], 1)) from++;
    int first = from, start = to;
    if (!match_runs(g, &x->shape, &reshape->shape, &from, &to)) return false;
    int64_t place = places[perm_of(x)[first]];
    for (int i = start; i < to; i++) out_sources[i] = place;
    for (int i = first; i < from; i++)
      if (!sym_is(x->shape.dim[i], 1) && places[perm_of(x)[i]] != place++) return false;
  }
  return true;
}

// reshape(transpose(x)) -> transpose(reshape(x))
static Node *sink_through_reshape(Rewriter *r, Node *node) {
  int rank = ir_rank(node);
  int64_t sources[MAX_RANK] = {0}, perm[MAX_RANK] = {0};
  if (!is_sinking(r, node->in[0]) || !find_sources(r->g, node, sources)) return NULL;
  // An axis of size 1 goes before the next one, unless it leads. At the end it follows the last
  // one, unless that is the densest, which it could only displace.
  if (rank > 1 && sources[rank - 1] < 0 && sources[rank - 2] < long_axes(node->in[0]) - 1)
    sources[rank - 1] = sources[rank - 2];
  for (int i = rank - 2; i > 0; i--)
    if (sources[i] < 0) sources[i] = sources[i + 1];
  Shape shape = node->shape;
  for (int i = 0; i < rank; i++) {
    for (int j = 0; j < rank; j++)
      perm[i] += sources[j] < sources[i] || (sources[j] == sources[i] && j < i);
    shape.dim[perm[i]] = node->shape.dim[i];
  }
  return ir_transpose(r->g, ir_reshape(r->g, node->in[0]->in[0], shape), perm);
}

// The transpose that brings the channels forward, if `x` is that as [batch, groups, all the rest].
static Node *grouped_transpose(Rewriter *r, Node *x) {
  Node *transpose = x->op == OP_RESHAPE ? x->in[0] : x;
  if (ir_rank(x) != 3 || ir_rank(transpose) < 3 || !is_sinking(r, transpose)) return NULL;
  return transpose == ir_move_axis(r->g, transpose->in[0], -1, 1) &&
                 sym_same(x->shape.dim[0], transpose->shape.dim[0]) &&
                 sym_exact_div(r->g, transpose->shape.dim[1], x->shape.dim[1])
             ? transpose
             : NULL;
}

// Of x [batch, positions, groups, channels]. The positions go first, as each is a dense row.
static Node *group_mean(Graph *g, Node *x) {
  return ir_mean(g, ir_mean(g, x, axis_bit(1)), axis_bit(3));
}

// norm(grouped(transpose(x))) -> grouped(transpose((x - mean) / deviation))
static Node *sink_through_group_norm(Rewriter *r, Node *norm) {
  Graph *g = r->g;
  Node *transpose = grouped_transpose(r, norm->in[0]);
  if (!transpose || norm->count > 1 || !norm->attrs.norm.centered) return NULL;
  Node *source = transpose->in[0];
  Sym *groups = norm->shape.dim[1];
  Shape shape = SHAPE(norm->shape.dim[0], shape_product(g, &source->shape, 1, ir_rank(source) - 1),
                      groups, sym_div(g, ir_dim(g, source, -1), groups));
  Node *x = ir_widen(g, ir_reshape(g, source, shape));
  // The variance takes the opposite difference, as one that both passes shared would be stored.
  Node *mean = group_mean(g, x), *gap = ir_sub(g, mean, x);
  Node *variance = ir_with(g, OP_ADD, group_mean(g, ir_mul(g, gap, gap)), norm->attrs.norm.epsilon);
  x = ir_cast(g, ir_div(g, ir_sub(g, x, mean), ir_unary(g, OP_SQRT, variance)), norm->dtype);
  return ir_reshape(g, ir_move_axis(g, ir_reshape(g, x, source->shape), -1, 1), norm->shape);
}

// f(grouped(transpose(x)), y) -> grouped(transpose(f(x, y))), where y has one element for a group
static Node *sink_through_groups(Rewriter *r, Node *node) {
  Graph *g = r->g;
  if (op_info[node->op].class != CLASS_MAP || node->in[0]->op != OP_RESHAPE) return NULL;
  Node *transpose = grouped_transpose(r, node->in[0]);
  if (!transpose || !shape_same(&node->shape, &node->in[0]->shape)) return NULL;
  Node *operands[3] = {transpose->in[0]};
  for (int i = 1; i < node->count; i++) {
    Node *y = ir_with_rank(g, node->in[i], 3);
    if (!sym_is(y->shape.dim[0], 1) || !sym_is(y->shape.dim[2], 1)) return NULL;
    Sym *groups = node->shape.dim[1];
    Shape shape = SHAPE(sym_int(g, 1), groups, sym_div(g, transpose->shape.dim[1], groups));
    operands[i] = ir_flatten(g, ir_broadcast(g, y, shape), 0, 3);
  }
  Node proto = *node;
  proto.shape = operands[0]->shape;
  return ir_reshape(g, ir_move_axis(g, ir_rebuild(g, &proto, operands), -1, 1), node->shape);
}

// transpose(x) -> reshape(x), which costs nothing, where no element moves
static Node *transpose_to_reshape(Rewriter *r, Node *node) {
  return keeps_order(node) ? ir_reshape(r->g, node->in[0], node->shape) : NULL;
}

void sink_transposes(Graph *g, Region *region) {
  static const Rule rules[] = {
      {ANY_OP, sink_through_operands},    {ANY_OP, sink_through_groups},
      {OP_NORM, sink_through_group_norm}, {OP_BROADCAST, sink_through_axes},
      {OP_SLICE, sink_through_axes},      {OP_PAD, sink_through_axes},
      {OP_REDUCE, sink_through_axes},     {OP_ARGMAX, sink_through_axes},
      {OP_WINDOWS, sink_through_windows}, {OP_GATHER, sink_through_gather},
      {OP_RESHAPE, sink_through_reshape}, {0}};
  static const Rule leftovers[] = {{OP_TRANSPOSE, transpose_to_reshape}, {0}};
  rewrite(g, region, rules, &(Map){0});
  rewrite(g, region, leftovers, NULL);
}

// conv(transpose(x), w) -> transpose(matmul(w, x)), where the convolution is pointwise, and so
// large and shallow that turning its tensors would cost more than its arithmetic.
static Node *pointwise_as_product(Rewriter *r, Node *conv) {
  enum { LEAST_ELEMENTS = 1 << 20, MOST_WEIGHTS = 256 * 256 };
  Graph *g = r->g;
  Node *x = conv->in[0], *weight = conv->in[1];
  int rank = ir_rank(conv);
  if (x->op != OP_TRANSPOSE || !dtype_is_half(x->dtype) ||
      sym_resolve(ir_size(g, x))->lowest < LEAST_ELEMENTS ||
      sym_resolve(ir_size(g, weight))->highest > MOST_WEIGHTS ||
      !sym_same(shape_product(g, &weight->shape, 1, rank), ir_dim(g, x, -1)) ||
      !sym_is(shape_product(g, &weight->shape, 1, rank - 1), 1) ||
      x != ir_move_axis(g, x->in[0], 1, -1))
    return NULL;
  for (int i = 0; i < rank - 2; i++)
    if (conv->attrs.conv.stride[i] > 1 || !sym_same(conv->shape.dim[i + 1], x->shape.dim[i + 1]))
      return NULL;
  Shape shape = x->in[0]->shape;
  shape.dim[1] = ir_dim(g, conv, -1);
  Node *y = ir_matmul(g, ir_flatten(g, weight, 1, rank), ir_flatten(g, x->in[0], 2, rank));
  return ir_move_axis(g, ir_reshape(g, y, shape), 1, -1);
}

void keep_channels_first(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_CONV, pointwise_as_product}, {0}};
  rewrite(g, region, rules, NULL);
}
