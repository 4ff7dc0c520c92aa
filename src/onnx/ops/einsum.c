// Einsum. Each operand first loses its repeated labels and its broadcast axes. Then pairs are
// contracted by matrix products, the pair that saves the most elements first.
#include <string.h>

#include "onnx/registry.h"

// Labels are numbered in the order of an implicit output: the axes of the ellipsis, A-Z, a-z.
enum { UPPER = MAX_MODEL_RANK, LOWER = UPPER + 26, LABELS = LOWER + 26, MAX_OPERANDS = 128 };

typedef uint64_t LabelSet;

typedef struct {
  int count, items[MAX_RANK];
} Labels;

typedef struct {
  Node *node;
  Labels labels;  // one for each axis
  LabelSet set;
} Operand;

// A term of the equation: its letters, and how many of them precede the ellipsis, or -1.
typedef struct {
  Labels letters;
  int ellipsis;
} Subscripts;

typedef struct {
  Graph *g;
  Sym *sizes[LABELS];
  Operand *operands;
  int count;
  LabelSet kept;  // by the output
} Einsum;

static LabelSet label_bit(int label) { return (LabelSet)1 << label; }

static void push_label(Graph *g, Labels *labels, int label) {
  if (labels->count == MAX_RANK) ir_refuse(g, "it needs a tensor of more than %d axes", MAX_RANK);
  labels->items[labels->count++] = label;
}

static int place_of(const Labels *labels, int label) {
  int place = 0;
  while (place < labels->count && labels->items[place] != label) place++;
  return place;
}

// ---- The equation

// Reads up to a comma, an arrow or the end.
static Subscripts parse_term(Graph *g, const char **cursor) {
  Subscripts term = {.ellipsis = -1};
  const char *at = *cursor;
  for (; *at && *at != ',' && strncmp(at, "->", 2) != 0; at++) {
    if (*at >= 'A' && *at <= 'Z') {
      push_label(g, &term.letters, UPPER + *at - 'A');
    } else if (*at >= 'a' && *at <= 'z') {
      push_label(g, &term.letters, LOWER + *at - 'a');
    } else if (term.ellipsis < 0 && !strncmp(at, "...", 3)) {
      term.ellipsis = term.letters.count;
      at += 2;
    } else if (*at != ' ') {
      ir_fail(g, "the equation is malformed at \"%.20s\"", at);
    }
  }
  *cursor = at;
  return term;
}

// The axes of an ellipsis line up from the last, as in broadcasting.
static Labels expand_term(Graph *g, const Subscripts *term, int ellipsis_rank) {
  Labels labels = {0};
  for (int i = 0; i <= term->letters.count; i++) {
    for (int j = ellipsis_rank; i == term->ellipsis && j > 0; j--)
      push_label(g, &labels, UPPER - j);
    if (i < term->letters.count) push_label(g, &labels, term->letters.items[i]);
  }
  return labels;
}

static Labels parse_output(Einsum *e, const char *rest, int ellipsis_rank) {
  int uses[LABELS] = {0};
  for (int i = 0; i < e->count; i++)
    for (int j = 0; j < e->operands[i].labels.count; j++) uses[e->operands[i].labels.items[j]]++;
  Subscripts term = {0};
  if (*rest) {
    rest += strlen("->");
    term = parse_term(e->g, &rest);
    if (*rest) ir_fail(e->g, "the equation has more than one output");
  } else {
    for (int label = UPPER; label < LABELS; label++)
      if (uses[label] == 1) push_label(e->g, &term.letters, label);
  }
  Labels labels = expand_term(e->g, &term, ellipsis_rank);
  for (int i = 0; i < labels.count; i++) {
    if (!uses[labels.items[i]] || e->kept & label_bit(labels.items[i]))
      ir_fail(e->g, "a letter of the equation's output is repeated, or is in no input");
    e->kept |= label_bit(labels.items[i]);
  }
  return labels;
}

// Labels the operands, and gives the labels of the output.
static Labels parse_equation(Einsum *e, const char *text) {
  int ellipsis_rank = 0;
  for (int i = 0; i < e->count; i++) {
    Operand *x = &e->operands[i];
    Subscripts term = parse_term(e->g, &text);
    if ((*text == ',') != (i + 1 < e->count))
      ir_fail(e->g, "the equation does not have one term for each of the %d inputs", e->count);
    text += *text == ',';
    int unnamed = ir_rank(x->node) - term.letters.count;
    if (unnamed < 0 || (unnamed && term.ellipsis < 0) || unnamed > UPPER)
      ir_fail(e->g, "input %d has shape %s, but its term has %d letters", i,
              shape_text(e->g, &x->node->shape), term.letters.count);
    x->labels = expand_term(e->g, &term, unnamed);
    ellipsis_rank = (int)max64(ellipsis_rank, unnamed);
  }
  return parse_output(e, text, ellipsis_rank);
}

// ---- One operand

// Removes the axes of a bit set, which have size 1.
static void drop_axes(Graph *g, Operand *x, uint32_t axes) {
  Operand rest = {ir_squeeze(g, x->node, axes)};
  for (int i = 0; i < x->labels.count; i++) {
    if (axes & axis_bit(i)) continue;
    push_label(g, &rest.labels, x->labels.items[i]);
    rest.set |= label_bit(x->labels.items[i]);
  }
  *x = rest;
}

static void take_diagonals(Graph *g, Operand *x) {
  for (int axis = x->labels.count - 1; axis > 0; axis--) {
    int first = place_of(&x->labels, x->labels.items[axis]);
    if (first == axis) continue;
    Sym *n = ir_dim(g, x->node, first);
    if (!guard_equal(g, n, ir_dim(g, x->node, axis)))
      ir_fail(g, "axes of shape %s share a letter, but not a size", shape_text(g, &x->node->shape));
    Node *squares = ir_flatten(g, ir_move_axis(g, x->node, axis, first + 1), first, first + 2);
    Node *places = ir_mul(g, ir_iota(g, I64, n), ir_sym(g, I64, sym_plus(g, n, 1)));
    x->node = ir_unsqueeze(g, ir_gather(g, squares, places, first), axis);
    drop_axes(g, x, axis_bit(axis));
  }
}

// Finds the size of each label, and drops the axes that only broadcast to it.
static void settle_sizes(Einsum *e) {
  Graph *g = e->g;
  for (Operand *x = e->operands; x < e->operands + e->count; x++) {
    for (int i = 0; i < x->labels.count; i++) {
      Sym **size = &e->sizes[x->labels.items[i]], *own = ir_dim(g, x->node, i);
      *size = *size ? shape_broadcast(g, &SHAPE(*size), &SHAPE(own)).dim[0] : own;
    }
  }
  for (Operand *x = e->operands; x < e->operands + e->count; x++) {
    uint32_t broadcast = 0;
    for (int i = 0; i < x->labels.count; i++)
      if (!guard_equal(g, ir_dim(g, x->node, i), e->sizes[x->labels.items[i]]))
        broadcast |= axis_bit(i);
    drop_axes(g, x, broadcast);
  }
}

static void sum_all_but(Graph *g, Operand *x, LabelSet needed) {
  uint32_t axes = 0;
  for (int i = 0; i < x->labels.count; i++)
    if (!(needed & label_bit(x->labels.items[i]))) axes |= axis_bit(i);
  x->node = ir_reduce(g, OP_ADD, x->node, axes);
  drop_axes(g, x, axes);
}

// `x` with its axes in the order of `labels`, which are the same ones.
static Node *in_order(Graph *g, const Operand *x, const Labels *labels) {
  int64_t perm[MAX_RANK] = {0};
  for (int i = 0; i < labels->count; i++) perm[i] = place_of(&x->labels, labels->items[i]);
  return ir_transpose(g, x->node, perm);
}

// ---- Pairs

// Appends those of the labels of `x` that are in `set`, and gives the new count.
static int append_labels(Graph *g, Labels *labels, const Operand *x, LabelSet set) {
  for (int i = 0; i < x->labels.count; i++)
    if (set & label_bit(x->labels.items[i])) push_label(g, labels, x->labels.items[i]);
  return labels->count;
}

// Axes `batch` to `split` - 1 become rows, and the later ones columns.
static Node *as_matrices(Graph *g, Node *x, int batch, int split) {
  return ir_flatten(g, ir_flatten(g, x, split, ir_rank(x)), batch, split);
}

static Operand contract(Einsum *e, const Operand *a, const Operand *b, LabelSet needed) {
  Graph *g = e->g;
  LabelSet shared = a->set & b->set, summed = shared & ~needed;
  Operand result = {.set = (a->set | b->set) & ~summed};
  int batch = append_labels(g, &result.labels, a, shared & needed);
  Labels right = result.labels;
  int left_split = append_labels(g, &result.labels, a, ~shared);
  Labels left = result.labels;
  append_labels(g, &left, a, summed);
  int right_split = append_labels(g, &right, a, summed);
  append_labels(g, &right, b, ~shared);
  append_labels(g, &result.labels, b, ~shared);

  Node *rows = as_matrices(g, in_order(g, a, &left), batch, left_split);
  Node *columns = as_matrices(g, in_order(g, b, &right), batch, right_split);
  Shape shape = {0};
  for (int i = 0; i < result.labels.count; i++)
    shape_push(g, &shape, e->sizes[result.labels.items[i]]);
  result.node = ir_reshape(g, (summed ? ir_matmul : ir_mul)(g, rows, columns), shape);
  return result;
}

// The labels that more than one operand has, and more than two.
typedef struct {
  LabelSet twice, thrice;
} Sharing;

static Sharing sharing(const Einsum *e) {
  Sharing s = {0};
  LabelSet once = 0;
  for (int i = 0; i < e->count; i++) {
    s.thrice |= s.twice & e->operands[i].set;
    s.twice |= once & e->operands[i].set;
    once |= e->operands[i].set;
  }
  return s;
}

// In the run being traced. It steers the order alone, which is right for any sizes.
static double elements(const Einsum *e, LabelSet set) {
  double count = 1;
  for (; set; set &= set - 1) count *= (double)e->sizes[__builtin_ctzll(set)]->value;
  return count;
}

static void contract_best_pair(Einsum *e) {
  Sharing s = sharing(e);
  Operand *x = e->operands;
  int first = -1, second = -1;
  double least = 0;
  for (int i = 0; i < e->count; i++) {
    for (int j = i + 1; j < e->count; j++) {
      LabelSet summed = x[i].set & x[j].set & ~(e->kept | s.thrice);
      double growth = elements(e, (x[i].set | x[j].set) & ~summed) - elements(e, x[i].set) -
                      elements(e, x[j].set);
      if (first < 0 || growth < least) first = i, second = j, least = growth;
    }
  }
  x[first] = contract(e, &x[first], &x[second], e->kept | s.thrice);
  x[second] = x[--e->count];
}

static void lower_einsum(Lowering *l) {
  const char *equation = attr_string(l, "equation", "");
  if (input_count(l) > MAX_OPERANDS) decline(l, "it has more than %d inputs", MAX_OPERANDS);
  claim(l);
  Graph *g = l->g;
  DType dtype = input(l, 0)->dtype;
  Einsum e = {g, .operands = NEW(g->arena, Operand, input_count(l)), .count = input_count(l)};
  for (int i = 0; i < e.count; i++) e.operands[i].node = input(l, i);
  Labels result = parse_equation(&e, equation);
  for (int i = 0; i < e.count; i++) take_diagonals(g, &e.operands[i]);
  settle_sizes(&e);
  // Half precision is rounded once, so only a lone product may stay in it.
  LabelSet needed = e.kept | sharing(&e).twice;
  bool has_partial_sums = e.count > 2;
  for (int i = 0; i < e.count; i++) has_partial_sums |= (e.operands[i].set & ~needed) != 0;
  for (int i = 0; has_partial_sums && i < e.count; i++) {
    e.operands[i].node = ir_widen(g, e.operands[i].node);
    sum_all_but(g, &e.operands[i], needed);
  }
  while (e.count > 1) contract_best_pair(&e);
  output(l, 0, ir_cast(g, in_order(g, e.operands, &result), dtype));
}

const OnnxOp einsum_ops[] = {
    {"", "Einsum", 12, OPSET_REVIEWED, ANY_COUNT, lower_einsum},
    {0},
};
