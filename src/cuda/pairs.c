#include "cuda/pairs.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "passes/rewrite.h"

enum { SLAB = 32, WORDS = SLAB / 2, SLAB_BYTES = 128 };

typedef union {
  float number;
  uint32_t bits;
} Word;

static uint32_t bits_of(float number) { return (Word){.number = number}.bits; }
static float float_of(uint32_t bits) { return (Word){.bits = bits}.number; }

// NaN counts as the largest.
static float largest_size(const float *elements, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; i++) {
    int32_t size = (int32_t)bits_of(fabsf(elements[i]));
    largest = size > largest ? size : largest;
  }
  return float_of(largest);
}

// A pair loses what lies 2^38 times below the largest weight, or the largest input near it. That
// would show where huge inputs meet faint weights, as in a pruned matrix or a filter bank. So there
// may be no more of those than chance leaves in a dense matrix.
static bool is_even(WeightMatrix m, float largest) {
  enum { FAINT_IN_LINE = 8, FAINT_IN_ALL = 1 << 10, ABSENT_IN_ALL = 1 << 17 };  // one in so many
  const float faint = largest * 0x1p-20F, absent = largest * 0x1p-30F;
  int32_t *by_column = calloc(m.depth, sizeof *by_column);
  bool holds = by_column;
  int64_t faints = 0, absents = 0, count = m.rows * m.depth;
  for (int64_t row = 0; holds && row < m.rows; row++) {
    const float *weights = m.elements + row * m.depth;
    int32_t row_faints = 0, row_absents = 0;
    for (int64_t i = 0; i < m.depth; i++) {
      int32_t is_faint = fabsf(weights[i]) < faint;
      row_faints += is_faint, by_column[i] += is_faint;
      row_absents += fabsf(weights[i]) < absent;
    }
    faints += row_faints, absents += row_absents;
    holds = row_faints <= m.depth / FAINT_IN_LINE && faints <= count / FAINT_IN_ALL &&
            absents <= count / ABSENT_IN_ALL;
  }
  for (int64_t i = 0; holds && i < m.depth; i++) holds = by_column[i] <= m.rows / FAINT_IN_LINE;
  free(by_column);
  return holds;
}

// The bits of the float16 nearest to `*x`, which it takes away. Adding a float whose last bit is
// that of the float16 rounds it, in a way that compilers can vectorise.
static inline uint32_t take_half(float *x) {
  enum { LEAST_NORMAL = 113 << 23, EXPONENT = 255 << 23, DROPPED = 13 };
  int32_t own = (int32_t)bits_of(*x) & EXPONENT, exponent = own > LEAST_NORMAL ? own : LEAST_NORMAL;
  float anchor = float_of(exponent + (DROPPED << 23)), sum = fabsf(*x) + anchor;
  uint32_t sign = bits_of(*x) >> 31 << 15;
  *x -= copysignf(sum - anchor, *x);
  return sign | (((exponent - LEAST_NORMAL) >> DROPPED) + bits_of(sum) - bits_of(anchor));
}

static void pair_slab(float *slab, float scale) {
  uint32_t words[2][WORDS];
  for (int i = 0; i < WORDS; i++) {
    float first = slab[i] * scale, second = slab[WORDS + i] * scale;
    words[0][i] = take_half(&first) | take_half(&second) << 16;
    words[1][i] = take_half(&first) | take_half(&second) << 16;
  }
  memcpy(slab, words, sizeof words);
}

double pair_weights(WeightMatrix m) {
  if (m.channels % SLAB || m.rows > INT32_MAX || m.depth > INT32_MAX) return 0;
  float largest = largest_size(m.elements, m.rows * m.depth);
  if (!(largest > 0x1p-60F && largest < 0x1p60F) || !is_even(m, largest)) return 0;
  float unit = ldexpf(1, ilogbf(largest) - 14);
  for (int64_t at = 0; at < m.rows * m.depth; at += SLAB) pair_slab(m.elements + at, 1 / unit);
  return unit;
}

// The paired constant of which `node` is a dense view, or NULL.
static Constant *paired_source(Graph *g, Node *node, Sym **out_offset) {
  const Node *source = dense_source(g, node, out_offset);
  Constant *data = source->op == OP_CONST ? source->attrs.constant.data : NULL;
  return data && data->unit && source->dtype == F32 ? data : NULL;
}

double pair_unit(Graph *g, const Node *product) {
  Sym *offset;
  const Constant *data = paired_source(g, product->in[1], &offset);
  return data ? data->unit : 0;
}

static Node *decoded(Graph *g, Node *view) {
  if (view->op != OP_CONST) return ir_rebuild_on(g, view, decoded(g, view->in[0]));
  Constant *data = view->attrs.constant.data;
  Sym *slabs = sym_int(g, (int64_t)data->bytes / SLAB_BYTES), *two = sym_int(g, 2);
  Node *parts = ir_widen(g, ir_constant(g, F16, SHAPE(slabs, two, sym_int(g, WORDS), two), data));
  Node *sums = ir_add(g, ir_part(g, parts, 1, 0, 1), ir_part(g, parts, 1, 1, 1));
  return ir_reshape(g, ir_move_axis(g, ir_with(g, OP_MUL, sums, data->unit), 3, 2), view->shape);
}

static bool takes_pairs(const Target *target, Graph *g, Node *node, Sym *offset) {
  const KernelOp *kernel = find_kernel_op(target, g, node);
  return kernel && kernel->takes_pairs && sym_exact_div(g, offset, sym_int(g, SLAB_BYTES)) &&
         sym_exact_div(g, ir_dim(g, node->in[1], -1), sym_int(g, SLAB));
}

static Node *decode_operands(Rewriter *r, Node *node) {
  Graph *g = r->g;
  Sym *offset;
  Node **operands = NULL;
  for (int i = 0; i < node->count; i++) {
    if (!paired_source(g, node->in[i], &offset)) continue;
    if ((i == 1 && takes_pairs(r->context, g, node, offset)) || paired_source(g, node, &offset))
      continue;
    if (!operands) operands = arena_copy(g->arena, node->in, node->count * sizeof *operands);
    operands[i] = decoded(g, node->in[i]);
  }
  return operands ? ir_rebuild(g, node, operands) : NULL;
}

void decode_pairs(Graph *g, const Target *target, Region *region) {
  static const Rule rules[] = {{ANY_OP, decode_operands}, {0}};
  rewrite(g, region, rules, (void *)target);
}
