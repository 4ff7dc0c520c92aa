// The linear models and support vector machines of ai.onnx.ml. Their specification leaves much
// open, above all for two classes; there they follow ONNX Runtime's CPU provider.
#include <math.h>
#include <stdlib.h>

#include "onnx/classical.h"
#include "onnx/numerics.h"
#include "onnx/registry.h"

// ---- Scores

typedef enum { NONE, SOFTMAX, LOGISTIC, SOFTMAX_ZERO, PROBIT } Transform;

static Transform attr_transform(Lowering *l) {
  return attr_choice(
      l, "post_transform",
      (const char *[]){"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT", NULL});
}

static Node *complement(Graph *g, Node *x) { return ir_sub(g, ir_float(g, F32, 1), x); }
static Node *is_positive(Graph *g, Node *x) { return ir_binary(g, OP_LT, ir_float(g, F32, 0), x); }

// By Winitzki's approximation of the inverse error function, which models are checked against.
static Node *probit(Graph *g, Node *p) {
  const double a = 0.147;
  Node *logarithm = ir_unary(g, OP_LOG, ir_with(g, OP_MUL, ir_mul(g, p, complement(g, p)), 4));
  Node *v = ir_with(g, OP_ADD, ir_with(g, OP_MUL, logarithm, 0.5), 2 / (M_PI * a));
  Node *root = ir_unary(g, OP_SQRT, ir_sub(g, ir_mul(g, v, v), ir_with(g, OP_DIV, logarithm, a)));
  Node *size = ir_unary(g, OP_SQRT, ir_with(g, OP_MUL, ir_sub(g, root, v), 2));
  return ir_select(g, ir_with(g, OP_LT, p, 0.5), ir_unary(g, OP_NEG, size), size);
}

// A lone score passes only PROBIT.
static Node *transformed(Graph *g, Node *scores, Transform transform) {
  if (transform == PROBIT) return probit(g, scores);
  if (transform == NONE || sym_is(ir_dim(g, scores, 1), 1)) return scores;
  if (transform == LOGISTIC) return ir_unary(g, OP_SIGMOID, scores);
  if (transform == SOFTMAX_ZERO)
    scores = ir_select(g, ir_with(g, OP_LE, ir_unary(g, OP_ABS, scores), 1e-7),
                       ir_float(g, F32, -INFINITY), scores);
  return ir_softmax(g, scores, 1);
}

// A lone score of the second class, with one for the first before it.
static Node *for_both_classes(Graph *g, Node *score, Transform transform) {
  if (transform == LOGISTIC) score = ir_unary(g, OP_SIGMOID, score);
  Node *both = ir_concat2(g, complement(g, score), score, 1);
  return transform == PROBIT ? probit(g, both) : both;
}

// `chosen` is [samples, 1].
static void output_labels(Lowering *l, Ints labels, Node *chosen) {
  Node *places = ir_squeeze(l->g, ir_cast(l->g, chosen, I64), axis_bit(1));
  output(l, 0, ir_gather(l->g, ints_node(l->g, labels), places, 0));
}

// ---- Linear models

static Node *as_rows(Graph *g, Floats values, int64_t rows) {
  if (rows < 1 || rows > values.count || values.count % rows)
    ir_fail(g, "an attribute's %d numbers do not make %lld rows", values.count, (long long)rows);
  return ir_reshape(g, floats_node(g, values),
                    SHAPE(sym_int(g, rows), sym_int(g, values.count / rows)));
}

static Node *linear_scores(Lowering *l, Floats coefficients, Floats intercepts, int64_t count) {
  Node *weight = as_rows(l->g, coefficients, count);
  return ir_linear(l->g, samples_input(l, 0), weight,
                   intercepts.count ? floats_node(l->g, intercepts) : NULL);
}

static void lower_linear_regressor(Lowering *l) {
  Floats coefficients = attr_floats(l, "coefficients"), intercepts = attr_floats(l, "intercepts");
  int64_t targets = attr_int(l, "targets", 1);
  Transform transform = attr_transform(l);
  claim(l);
  output(l, 0, transformed(l->g, linear_scores(l, coefficients, intercepts, targets), transform));
}

static void lower_linear_classifier(Lowering *l) {
  Floats coefficients = attr_floats(l, "coefficients"), intercepts = attr_floats(l, "intercepts");
  Ints labels = attr_ints(l, "classlabels_ints");
  Transform transform = attr_transform(l);
  attr_ignore(l, "multi_class");  // it tells how the model was trained
  int count = intercepts.count ? intercepts.count : labels.count;
  bool is_pair = count == 1 && labels.count == 2;
  if (count != labels.count && !is_pair) decline(l, "its labels and intercepts differ in number");
  claim(l);
  Graph *g = l->g;
  Node *scores = linear_scores(l, coefficients, intercepts, count);
  output_labels(l, labels, is_pair ? is_positive(g, scores) : ir_argmax(g, scores, 1, false));
  output(l, 1, (is_pair ? for_both_classes : transformed)(g, scores, transform));
}

// ---- Support vector machines

typedef enum { LINEAR, POLY, RBF, SIGMOID } KernelKind;

typedef struct {
  KernelKind kind;
  double gamma, offset, degree;
  Floats vectors, coefficients, rho;
  Transform transform;
} Machine;

static Machine attr_machine(Lowering *l) {
  Machine machine = {
      attr_choice(l, "kernel_type", (const char *[]){"LINEAR", "POLY", "RBF", "SIGMOID", NULL}),
      .vectors = attr_floats(l, "support_vectors"), .coefficients = attr_floats(l, "coefficients"),
      .rho = attr_floats(l, "rho"), .transform = attr_transform(l)};
  Floats parameters = attr_floats(l, "kernel_params");
  if (parameters.count && parameters.count != 3) decline(l, "kernel_params is not three numbers");
  if (!machine.rho.count) decline(l, "attribute rho is missing");
  if (parameters.count) {
    machine.gamma = parameters.items[0];
    machine.offset = parameters.items[1];
    machine.degree = parameters.items[2];
  }
  return machine;
}

// [samples, count]
static Node *kernel_values(Lowering *l, const Machine *machine, int64_t count) {
  Graph *g = l->g;
  Node *x = samples_input(l, 0), *vectors = as_rows(g, machine->vectors, count);
  if (machine->kind == RBF) {  // features need not be centred, so float32 would cancel
    Node *squares = squared_distances(g, ir_cast(g, x, F64), ir_cast(g, vectors, F64));
    return ir_unary(g, OP_EXP, ir_with(g, OP_MUL, ir_cast(g, squares, F32), -machine->gamma));
  }
  Node *y = ir_linear(g, x, vectors, NULL);
  if (machine->kind == LINEAR) return y;
  y = ir_with(g, OP_ADD, ir_with(g, OP_MUL, y, machine->gamma), machine->offset);
  return machine->kind == POLY ? ir_with(g, OP_POW, y, machine->degree) : ir_unary(g, OP_TANH, y);
}

static void lower_svm_regressor(Lowering *l) {
  Machine machine = attr_machine(l);
  int64_t count = attr_int(l, "n_supports", 0);
  bool is_one_class = attr_int(l, "one_class", 0);
  claim(l);
  Graph *g = l->g;
  Node *x = count ? kernel_values(l, &machine, count) : samples_input(l, 0);
  Node *y = ir_linear(g, x, as_rows(g, machine.coefficients, 1), NULL);
  y = ir_with(g, OP_ADD, y, machine.rho.items[0]);
  if (is_one_class) y = ir_select(g, is_positive(g, y), ir_float(g, F32, 1), ir_float(g, F32, -1));
  output(l, 0, y);
}

// The kernel values of each class's vectors, weighed against each other class, as
// [samples, classes * (classes - 1)]. Classes are padded with zeros to one number of vectors.
static Node *class_sums(Lowering *l, const Machine *machine, Ints counts) {
  Graph *g = l->g;
  int64_t total = 0, most = 0;
  for (int i = 0; i < counts.count; i++) {
    if (counts.items[i] < 0 || counts.items[i] > machine->vectors.count)
      ir_fail(g, "vectors_per_class does not fit support_vectors");
    total += counts.items[i];
    most = max64(most, counts.items[i]);
  }
  Node *own = ir_unsqueeze(g, ints_node(g, counts), 1), *slots = ir_iota(g, I64, sym_int(g, most));
  Node *places = ir_add(g, ir_cumulate(g, OP_ADD, own, 0, false, true), slots);
  places = ir_select(g, ir_binary(g, OP_LT, slots, own), places, ir_int(g, I64, total));
  Node *factors[] = {kernel_values(l, machine, total),
                     as_rows(g, machine->coefficients, counts.count - 1)};
  if (!sym_is(ir_dim(g, factors[1], 1), total))
    ir_fail(g, "coefficients does not fit support_vectors");
  for (int i = 0; i < 2; i++) {
    Node *padded = ir_pad(g, factors[i], 1, sym_int(g, 0), sym_int(g, 1), NULL);
    factors[i] = ir_move_axis(g, ir_gather(g, padded, places, 1), 0, 1 + i);
  }
  return ir_flatten(g, ir_move_axis(g, ir_matmul(g, factors[0], factors[1]), 0, 1), 1, 3);
}

// One decision for each pair of classes i < j, in that order: [samples, pairs]. It is positive for
// class i. `out_winner` gets the class that wins the most pairs.
static Node *pair_decisions(Lowering *l, const Machine *machine, Ints counts, Node **out_winner) {
  Graph *g = l->g;
  int64_t classes = counts.count, others = classes - 1;
  int pairs = machine->rho.count;
  int64_t *firsts = NEW(g->arena, int64_t, pairs), *seconds = NEW(g->arena, int64_t, pairs);
  int64_t *pair_of = NEW(g->arena, int64_t, classes * others);
  for (int64_t i = 0, pair = 0; i < classes; i++) {
    for (int64_t j = i + 1; j < classes; j++, pair++) {
      firsts[pair] = i * others + j - 1;
      seconds[pair] = j * others + i;
      pair_of[firsts[pair]] = pair_of[seconds[pair]] = pair;
    }
  }
  Node *sums = class_sums(l, machine, counts);
  Node *decisions = ir_add(g, ir_gather(g, sums, ints_node(g, (Ints){pairs, firsts}), 1),
                           ir_gather(g, sums, ints_node(g, (Ints){pairs, seconds}), 1));
  decisions = ir_add(g, decisions, floats_node(g, machine->rho));

  Shape grid = SHAPE(sym_int(g, classes), sym_int(g, others));
  Node *first_wins = ir_gather(g, is_positive(g, decisions), ir_table(g, I64, grid, pair_of), 1);
  Node *is_second =
      ir_binary(g, OP_LT, ir_iota(g, I32, grid.dim[1]), ir_iota_along(g, I32, grid.dim[0], 0, 2));
  Node *wins = ir_cast(g, ir_binary(g, OP_XOR, first_wins, is_second), I32);
  Node *votes = ir_squeeze(g, ir_reduce(g, OP_ADD, wins, axis_bit(2)), axis_bit(2));
  *out_winner = ir_argmax(g, votes, 1, false);
  return decisions;
}

static double dot(const double *a, const double *b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}

// The second method of Wu, Lin and Weng (2004): p minimises p'Qp and sums to 1. It stops where
// LIBSVM does, which is early enough to show in the result. `slopes` is room for Qp.
static void minimise(const double *q, int64_t n, double *p, double *slopes) {
  for (int64_t i = 0; i < n; i++) p[i] = 1 / (double)n;
  for (int64_t i = 0; i < n; i++) slopes[i] = dot(q + i * n, p, n);
  for (int sweep = 0; sweep < 100; sweep++) {
    double level = dot(p, slopes, n), worst = 0;
    for (int64_t i = 0; i < n; i++) worst = fmax(worst, fabs(slopes[i] - level));
    if (worst < 0.005 / (double)n) return;
    for (int64_t i = 0; i < n; i++) {
      double step = (dot(p, slopes, n) - slopes[i]) / q[i * n + i];
      p[i] += step;
      for (int64_t j = 0; j < n; j++) {
        p[j] /= 1 + step;
        slopes[j] = (slopes[j] + step * q[i * n + j]) / (1 + step);
      }
    }
  }
}

// From the chance of the first class in each pair, that of each class. `settings` is their number.
static Status couple_pairs(const void *settings, const HostTensor *inputs, HostTensor *outputs) {
  int64_t n = *(const int *)settings, samples = inputs->dims[0];
  TRY(host_tensor_create(F64, 2, (int64_t[]){samples, n}, outputs));
  double *q = malloc((size_t)(n + 1) * n * sizeof *q);
  if (!q) return out_of_memory();
  const float *chance = inputs->data;
  for (int64_t sample = 0; sample < samples; sample++) {
    for (int64_t i = 0; i < n; i++) q[i * n + i] = 0;
    for (int64_t i = 0; i < n; i++) {
      for (int64_t j = i + 1; j < n; j++) {
        double first = *chance++, second = 1 - first;
        q[i * n + i] += second * second;
        q[j * n + j] += first * first;
        q[i * n + j] = q[j * n + i] = -first * second;
      }
    }
    minimise(q, n, (double *)outputs->data + sample * n, q + n * n);
  }
  free(q);
  return OK;
}

static Node *probabilities(Lowering *l, Node *decisions, Floats slopes, Floats shifts,
                           int classes) {
  Graph *g = l->g;
  Node *odds = ir_add(g, ir_mul(g, decisions, floats_node(g, slopes)), floats_node(g, shifts));
  Node *chances = ir_unary(g, OP_SIGMOID, ir_unary(g, OP_NEG, odds)), *coupled;
  chances = ir_with(g, OP_MIN, ir_with(g, OP_MAX, chances, 1e-7), 1 - 1e-7);
  HostCall call = {couple_pairs, arena_copy(g->arena, &classes, sizeof classes), 1, 1};
  run_on_host(l, call, &chances, &coupled);
  return ir_cast(g, coupled, F32);
}

// Without support vectors, each class has a row of coefficients. Of two classes, the second is also
// chosen when the best score passes a threshold.
static void classify_linearly(Lowering *l, const Machine *machine, Ints labels) {
  Graph *g = l->g;
  Node *scores =
      linear_scores(l, machine->coefficients, (Floats){1, machine->rho.items}, labels.count);
  Node *winner = ir_argmax(g, scores, 1, false);
  if (labels.count == 2) {
    bool has_negative = false;
    for (int i = 0; i < machine->coefficients.count; i++)
      has_negative |= machine->coefficients.items[i] < 0;
    Node *best = ir_reduce(g, OP_MAX, scores, axis_bit(1));
    Node *passes =
        has_negative ? is_positive(g, best) : ir_binary(g, OP_LE, ir_float(g, F32, 0.5), best);
    winner = ir_select(g, passes, ir_int(g, I64, 1), winner);
  }
  output_labels(l, labels, winner);
  output(l, 1, transformed(g, scores, machine->transform));
}

static void lower_svm_classifier(Lowering *l) {
  Machine machine = attr_machine(l);
  Ints labels = attr_ints(l, "classlabels_ints"), counts = attr_ints(l, "vectors_per_class");
  Floats slopes = attr_floats(l, "prob_a"), shifts = attr_floats(l, "prob_b");
  int64_t pairs = (int64_t)labels.count * (labels.count - 1) / 2;
  if (machine.vectors.count &&
      (counts.count != labels.count || machine.rho.count != pairs || slopes.count != shifts.count ||
       (slopes.count && slopes.count != pairs)))
    decline(l, "vectors_per_class, rho, prob_a or prob_b does not fit its %d labels", labels.count);
  claim(l);
  if (!machine.vectors.count) {
    classify_linearly(l, &machine, labels);
    return;
  }
  Graph *g = l->g;
  Node *winner, *scores = pair_decisions(l, &machine, counts, &winner);
  if (slopes.count) {
    winner = keep(l, winner);
    scores = probabilities(l, scores, slopes, shifts, labels.count);
  } else if (pairs == 1 && machine.transform == NONE) {
    scores = ir_concat2(g, ir_unary(g, OP_NEG, scores), scores, 1);
  }
  bool is_lone = pairs == 1 && !slopes.count && machine.transform != NONE;
  output_labels(l, labels, winner);
  output(l, 1, (is_lone ? for_both_classes : transformed)(g, scores, machine.transform));
}

const OnnxOp predictors_ops[] = {
    {ONNX_ML, "LinearClassifier", 1, 1, 1, lower_linear_classifier},
    {ONNX_ML, "LinearRegressor", 1, 1, 1, lower_linear_regressor},
    {ONNX_ML, "SVMClassifier", 1, 1, 1, lower_svm_classifier},
    {ONNX_ML, "SVMRegressor", 1, 1, 1, lower_svm_regressor},
    {0},
};
