// One IR node as MLX operations, with the sizes of the run.
#include <math.h>

#include "ir/build.h"
#include "mlx/native.h"
#include "mlx/player.h"

static int64_t eval(Player *p, const Sym *sym) { return sym_eval(sym, p->run->bindings); }
static void push(MlxInts *ints, int64_t value) { ints->items[ints->count++] = value; }

static MlxArray *op1(Player *p, int op, MlxArray *a) {
  return player_call(p, (MlxCall){op, .count = 1, .in = &a});
}

static MlxArray *op2(Player *p, int op, MlxArray *a, MlxArray *b) {
  return player_call(p, (MlxCall){op, .count = 2, .in = (MlxArray *[]){a, b}});
}

static MlxArray *where(Player *p, MlxArray *condition, MlxArray *a, MlxArray *b) {
  return player_call(p, (MlxCall){OP_SELECT, .count = 3, .in = (MlxArray *[]){condition, a, b}});
}

static MlxArray *cast(Player *p, MlxArray *x, DType dtype) {
  return player_call(p, (MlxCall){OP_CAST, .count = 1, .in = &x, .dtype = dtype});
}

static MlxArray *leaf(Player *p, const Node *node) {
  void **known = map_slot(&p->arena, &p->leaves, &node->id, sizeof node->id);
  if (*known) return *known;
  if (node->op == OP_CONST)
    return *known = player_tensor(p, node, node->attrs.constant.data->device, false);
  int64_t count = shape_count_now(&node->shape);
  void *elements = arena_alloc(&p->arena, count, dtype_size(node->dtype));
  for (int64_t i = 0; i < count; i++)
    scalar_store(elements, node->dtype, i, eval(p, node->elements[i]));
  return *known = player_tensor(p, node, elements, true);
}

// MLX rounds down, and dividing by 0, or the lowest integer by -1, can kill the process.
static MlxArray *divide_integers(Player *p, const Node *node, MlxArray *a, MlxArray *b) {
  MlxArray *zero = player_number(p, node->dtype, 0), *special = op2(p, OP_EQ, b, zero);
  bool is_signed = dtype_is_signed(node->dtype);
  if (is_signed)
    special = op2(p, OP_OR, special, op2(p, OP_EQ, b, player_number(p, node->dtype, -1)));
  MlxArray *safe = where(p, special, player_number(p, node->dtype, 1), b);
  MlxArray *rest = op2(p, MLX_REMAINDER, a, safe);
  if (is_signed) {
    MlxArray *signs_differ = op2(p, OP_LT, op2(p, OP_XOR, a, safe), zero);
    rest = where(p, op2(p, OP_AND, signs_differ, cast(p, rest, BOOL)), op2(p, OP_SUB, rest, safe),
                 rest);
  }
  if (node->op == OP_REM) return rest;
  return where(p, special, op2(p, OP_MUL, a, b),
               op2(p, MLX_FLOOR_DIVIDE, op2(p, OP_SUB, a, rest), safe));
}

static MlxArray *float_remainder(Player *p, const Node *node, MlxArray *a, MlxArray *b) {
  MlxArray *rest = op2(p, MLX_REMAINDER, op1(p, OP_ABS, a), op1(p, OP_ABS, b));
  return where(p, op2(p, OP_LT, a, player_number(p, node->dtype, 0)), op1(p, OP_NEG, rest), rest);
}

static MlxArray *largest(Player *p, MlxArray *x) {
  x = player_call(p, (MlxCall){OP_RESHAPE, .count = 1, .in = &x, .shape = {1, {-1}}});
  return player_call(p, (MlxCall){OP_REDUCE, .count = 1, .in = &x, .dtype = I64, .axes = {1, {0}},
                                  .combine = OP_MAX});
}

static MlxArray *check(Player *p, const Node *node, MlxArray *x, MlxArray *ok) {
  MlxArray *offenders = where(p, ok, player_number(p, node->dtype, scalar_lowest(node->dtype)), x);
  MlxArray *verdict[] = {largest(p, op1(p, OP_NOT, ok)), largest(p, offenders)};
  for (int i = 0; i < COUNT_OF(verdict); i++) player_set(p, player_own(p, p->verdicts), verdict[i]);
  VEC_PUSH(&p->arena, p->checks, node);
  return where(p, ok, x, player_number(p, node->dtype, node->attrs.check.harmless));
}

static MlxArray *take(Player *p, MlxArray *x, MlxArray *rows) { return op2(p, OP_GATHER, x, rows); }

// Chooses whole rows of a tensor of `rank` axes.
static MlxArray *where_rows(Player *p, int rank, MlxArray *condition, MlxArray *a, MlxArray *b) {
  MlxCall column = {OP_RESHAPE, .count = 1, .in = &condition, .shape = {1, {-1}}};
  while (column.shape.count < rank) push(&column.shape, 1);
  return where(p, player_call(p, column), a, b);
}

// A scatter from one of 32-bit places. The updates are sorted by their row, and combined by
// doubling until the last of each row holds them all; each row then takes its last update.
static MlxArray *scatter_by_places(Player *p, const Node *node, MlxArray *const *in) {
  int combine = (int)node->attrs.scatter.combine, rank = ir_rank(node);
  int64_t count = eval(p, node->in[1]->shape.dim[0]);
  MlxArray *x = in[0], *rows = in[1], *updates = in[2];
  if (dtype_is_half(node->dtype)) updates = cast(p, updates, F32);
  MlxArray *zero = player_number(p, I32, 0), *none = player_number(p, I32, -1);
  MlxArray *places = player_call(p, (MlxCall){OP_IOTA, .shape = {1, {count}}});
  if (combine != SCATTER_REPLACE) {
    MlxArray *order = op1(p, OP_ARGSORT, rows);
    rows = take(p, rows, order), updates = take(p, updates, order);
  }
  for (int64_t reach = 1; combine != SCATTER_REPLACE && reach < count; reach *= 2) {
    MlxArray *back = op2(p, OP_SUB, places, player_number(p, I32, reach));
    MlxArray *earlier = op2(p, OP_MAX, back, zero);
    MlxArray *joins =
        op2(p, OP_AND, op2(p, OP_LE, zero, back), op2(p, OP_EQ, take(p, rows, earlier), rows));
    updates =
        where_rows(p, rank, joins, op2(p, combine, take(p, updates, earlier), updates), updates);
  }
  MlxArray *last = player_call(p, (MlxCall){OP_BROADCAST, .count = 1, .in = &none,
                                            .shape = {1, {eval(p, node->shape.dim[0])}}});
  last = player_call(p, (MlxCall){OP_SCATTER, .count = 3, .in = (MlxArray *[]){last, rows, places},
                                  .combine = OP_MAX});
  updates = take(p, updates, op2(p, OP_MAX, last, zero));
  if (combine != SCATTER_REPLACE) updates = op2(p, combine, x, updates);
  return where_rows(p, rank, op2(p, OP_LE, zero, last), cast(p, updates, node->dtype), x);
}

static void set_slice(Player *p, const Node *node, MlxCall *call) {
  MlxInts source = player_shape(p, node->in[0]);
  for (int i = 0; i < ir_rank(node); i++) {
    int64_t start = eval(p, node->attrs.slice.start[i]), step = node->attrs.slice.step[i];
    if (call->shape.items[i] == 1) step = 1;
    int64_t stop = start + step * (call->shape.items[i] - 1) + (step > 0 ? 1 : -1);
    push(&call->low, start);
    push(&call->high, stop < 0 ? stop - source.items[i] : stop);  // -1 would count from the end
    push(&call->steps, step);
  }
}

static void set_windows(Player *p, const Node *node, MlxCall *call) {
  MlxInts source = player_shape(p, node->in[0]);
  int64_t stride = 1;
  int next = call->steps.count = ir_rank(node);
  for (int i = source.count - 1; i >= 0; stride *= source.items[i--]) {
    bool is_split = i == node->attrs.windows.axis;
    if (is_split) call->steps.items[--next] = stride * eval(p, node->attrs.windows.dilation);
    call->steps.items[--next] = stride * (is_split ? eval(p, node->attrs.windows.stride) : 1);
  }
}

static void set_pad(Player *p, const Node *node, MlxCall *call) {
  MlxInts source = player_shape(p, node->in[0]);
  for (int i = 0; i < source.count; i++) {
    push(&call->axes, i);
    push(&call->low, eval(p, node->attrs.pad.before[i]));
    push(&call->high, call->shape.items[i] - source.items[i] - call->low.items[i]);
  }
}

// On the CPU, MLX copies out every window for one matrix product, where its kind of convolution
// allows.
static size_t window_bytes(const Player *p, const Node *node, const MlxCall *call,
                           const MlxInts *taps) {
  if (!player_is_on_cpu(p) || (call->groups > 1 && ir_rank(node) > 3)) return 0;
  double bytes = (double)sizeof(float) *
                 (double)(call->shape.items[0] * call->groups * taps->items[taps->count - 1]);
  for (int i = 1; i < ir_rank(node) - 1; i++) {
    if (call->dilations.items[i - 1] > 1) return 0;
    bytes *= (double)(call->shape.items[i] * taps->items[i]);
  }
  return (size_t)fmin(bytes, (double)INT64_MAX);
}

static MlxArray *convolve(Player *p, const Node *node, MlxCall call) {
  MlxInts source = player_shape(p, node->in[0]), taps = player_shape(p, node->in[1]);
  call.groups = node->attrs.conv.groups;
  for (int i = 0; i < ir_rank(node) - 2; i++) {
    push(&call.steps, node->attrs.conv.stride[i]);
    push(&call.dilations, node->attrs.conv.dilation[i]);
    push(&call.low, eval(p, node->attrs.conv.before[i]));
    int64_t span = (call.shape.items[i + 1] - 1) * call.steps.items[i] +
                   (taps.items[i + 1] - 1) * call.dilations.items[i] + 1;
    push(&call.high, max64(span - call.low.items[i] - source.items[i + 1], 0));
  }
  // Negative padding at the end leaves surplus outputs.
  p->workspace_bytes = window_bytes(p, node, &call, &taps);
  MlxArray *whole = player_call(p, call);
  MlxCall crop = {OP_SLICE, .count = 1, .in = &whole, .low.count = call.shape.count,
                  .high = call.shape};
  while (crop.steps.count < call.shape.count) push(&crop.steps, 1);
  return player_call(p, crop);
}

static void set_attributes(Player *p, const Node *node, MlxCall *call) {
  const Attrs *attrs = &node->attrs;
  switch (node->op) {
    case OP_SLICE: set_slice(p, node, call); break;
    case OP_WINDOWS: set_windows(p, node, call); break;
    case OP_PAD: set_pad(p, node, call); break;
    case OP_CONCAT: call->axis = attrs->concat.axis; break;
    case OP_GATHER: call->axis = attrs->gather.axis; break;
    case OP_ARGSORT: call->axis = attrs->argsort.axis; break;
    case OP_SCATTER: call->combine = attrs->scatter.combine; break;
    case OP_ARGMAX: call->axis = attrs->argmax.axis, call->reverse = attrs->argmax.smallest; break;
    case OP_TRANSPOSE:
      for (int i = 0; i < ir_rank(node); i++) push(&call->axes, attrs->transpose.perm[i]);
      break;
    case OP_REDUCE:
      call->combine = attrs->reduce.combine;
      for (int i = 0; i < ir_rank(node); i++)
        if (attrs->reduce.axes >> i & 1) push(&call->axes, i);
      break;
    case OP_CUMULATE:
      call->combine = attrs->cumulate.combine, call->axis = attrs->cumulate.axis;
      call->reverse = attrs->cumulate.reverse, call->exclusive = attrs->cumulate.exclusive;
      break;
    default: break;
  }
}

// MLX sums half precision in half precision, and on the CPU has BLAS for float32 alone.
static bool is_widened(const Player *p, const Node *node) {
  bool is_product = node->op == OP_MATMUL || node->op == OP_CONV;
  bool is_sum = node->op == OP_REDUCE ||
                (node->op == OP_SCATTER && node->attrs.scatter.combine != SCATTER_REPLACE);
  return dtype_is_half(node->dtype) && (is_sum || (is_product && !p->can->half_products));
}

// In float32, MLX's CPU code overflows exp from 88 on, and leaves erf no digits near 0. It is also
// slower: for 1.6 million elements these take 14, 34, 22 and 16 ms, and by way of float64 6, 16, 14
// and 7 ms.
static bool needs_double(const Player *p, const Node *node) {
  Op op = node->op;
  return player_is_on_cpu(p) &&
         (op == OP_EXP || op == OP_ERF || op == OP_SIGMOID || op == OP_SOFTMAX);
}

// Reducing a view with gaps, MLX's CPU code takes the outputs in blocks as long as the distance
// between terms, and such a block can run over the end of a row.
static bool has_gaps(Player *p, const Node *x) {
  for (; op_info[x->op].class == CLASS_VIEW; x = x->in[0])
    if (x->op == OP_SLICE || (x->op == OP_WINDOWS && eval(p, x->attrs.windows.dilation) > 1))
      return true;
  return false;
}

// It also adds into one running total, which in float32 drifts.
static MlxArray *terms_for_cpu(Player *p, const Node *reduce, MlxArray *x) {
  enum { MOST_FLOAT_TERMS = 256 };
  MlxInts source = player_shape(p, reduce->in[0]);
  int64_t terms = 1;
  for (int i = 0; i < source.count; i++)
    if (reduce->attrs.reduce.axes >> i & 1) terms *= source.items[i];
  if (has_gaps(p, reduce->in[0])) x = op1(p, MLX_CONTIGUOUS, x);
  bool drifts = reduce->attrs.reduce.combine == OP_ADD && dtype_accumulator(reduce->dtype) == F32;
  return drifts && terms > MOST_FLOAT_TERMS ? cast(p, x, F64) : x;
}

MlxArray *translate(Player *p, const Node *node, MlxArray *const *in) {
  if (node->op == OP_CONST || node->op == OP_HOST) return leaf(p, node);
  if (node->op == OP_NATIVE) return native_translate(p, node, in);
  if (node->op == OP_PICK) return in[0];
  if (node->op == OP_AFTER && node->in[1]->dtype == F64)  // MLX chooses the stream of this one
    return op2(p, OP_AFTER, in[0], cast(p, in[1], BOOL));
  if (node->op == OP_SCATTER && !mlx_has_scatter(p->can, node))
    return scatter_by_places(p, node, in);
  if (node->op == OP_CHECK) return check(p, node, in[0], in[1]);
  if ((node->op == OP_DIV || node->op == OP_REM) && !dtype_is_float(node->dtype))
    return divide_integers(p, node, in[0], in[1]);
  if (needs_double(p, node)) return cast(p, op1(p, node->op, cast(p, in[0], F64)), node->dtype);
  if (node->op == OP_REM) return float_remainder(p, node, in[0], in[1]);
  MlxCall call = {node->op, .count = node->count, .in = in, .dtype = node->dtype,
                  .shape = player_shape(p, node)};
  MlxArray *widened[3];
  if (is_widened(p, node)) {
    for (int i = 0; i < node->count; i++)
      widened[i] = node->in[i]->dtype == node->dtype ? cast(p, in[i], F32) : in[i];
    call.in = widened;
  }
  if (node->op == OP_REDUCE && player_is_on_cpu(p)) {
    widened[0] = terms_for_cpu(p, node, call.in[0]);
    call.in = widened;
  }
  set_attributes(p, node, &call);
  return node->op == OP_CONV ? convolve(p, node, call) : player_call(p, call);
}
