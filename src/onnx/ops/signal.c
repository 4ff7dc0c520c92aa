// Fourier transforms, windows and mel filters.
//
// A signal is [rows, length, 1 or 2]: real, or real and imaginary. A short transform is a product
// with a matrix. A long one is split into short ones (Cooley and Tukey). One whose length has a
// large prime factor, or changes from run to run, is a convolution at a power of two (Bluestein).
#include <inttypes.h>
#include <math.h>

#include "ir/fold.h"
#include "onnx/registry.h"

#define TAU 6.283185307179586476925

// The longest transform by one matrix, and the longest factor split off by choice.
enum { MAX_DIRECT = 128, RADIX = 32 };
enum { FORWARD = -1, INVERSE = 1 };  // the sign of the exponent

static Node *transform(Graph *g, Node *x, int direction);

static Node *with_length(Graph *g, Node *x, int axis, Sym *length) {
  return ir_pad(g, x, axis, sym_int(g, 0), sym_sub(g, length, ir_dim(g, x, axis)), NULL);
}

static Node *as_complex(Graph *g, Node *x) { return with_length(g, x, -1, sym_int(g, 2)); }

static Node *complex_product(Graph *g, Node *x, Node *real, Node *imaginary) {
  x = as_complex(g, x);
  Node *signs = ir_with(g, OP_SUB, ir_with(g, OP_MUL, ir_iota(g, x->dtype, sym_int(g, 2)), 2), 1);
  return ir_add(g, ir_mul(g, x, real), ir_mul(g, ir_flip(g, x, -1), ir_mul(g, imaginary, signs)));
}

// Turns `x` by `steps` / `period` of a circle. Whole turns are taken out exactly, as integers.
static Node *rotate(Graph *g, Node *x, Node *steps, Sym *period, int direction) {
  Node *half = ir_sym(g, I64, sym_div(g, period, sym_int(g, 2)));
  steps = ir_sub(g, ir_binary(g, OP_REM, ir_add(g, steps, half), ir_sym(g, I64, period)), half);
  Node *turns = ir_div(g, ir_cast(g, steps, x->dtype), ir_sym(g, x->dtype, period));
  Node *angle = ir_with(g, OP_MUL, turns, direction * TAU);
  return complex_product(g, x, ir_unary(g, OP_COS, angle), ir_unary(g, OP_SIN, angle));
}

static Node *transform_directly(Graph *g, Node *x, int64_t length, int direction) {
  int64_t parts = guard_value(g, ir_dim(g, x, 2)), at = 0;
  void *matrix = arena_alloc(g->arena, 2 * length * length * parts, dtype_size(x->dtype));
  for (int64_t row = 0; row < 2 * length; row++)
    for (int64_t column = 0; column < length * parts; column++) {
      // Each entry is a cosine, a quarter turn on for an imaginary input and back for such an
      // output.
      int64_t quarters = 4 * direction * (row / 2 * (column / parts) % length) +
                         (column % parts - row % 2) * length;
      bool is_zero = quarters % length == 0 && quarters / length % 2;
      double entry = is_zero ? 0 : cos(TAU * (double)quarters / (double)(4 * length));
      scalar_store(matrix, x->dtype, at++, scalar_cast(scalar_of_double(entry), F64, x->dtype));
    }
  Node *weight =
      ir_table(g, x->dtype, SHAPE(sym_int(g, 2 * length), sym_int(g, length * parts)), matrix);
  return ir_reshape(g, ir_linear(g, ir_flatten(g, x, 1, 3), weight, NULL),
                    SHAPE(ir_dim(g, x, 0), sym_int(g, length), sym_int(g, 2)));
}

// Swaps the middle axes of [rows, a, b, parts], and transforms along what was `a`.
static Node *transform_columns(Graph *g, Node *x, int direction) {
  x = ir_move_axis(g, x, 1, 2);
  Shape shape = x->shape;
  shape.dim[3] = sym_int(g, 2);
  return ir_reshape(g, transform(g, ir_flatten(g, x, 0, 2), direction), shape);
}

static Node *transform_by_factor(Graph *g, Node *x, int64_t length, int64_t factor, int direction) {
  Sym *first = sym_int(g, factor), *rest = sym_int(g, length / factor);
  x = transform_columns(g, ir_reshape(g, x, SHAPE(ir_dim(g, x, 0), first, rest, ir_dim(g, x, 2))),
                        direction);
  Node *steps = ir_mul(g, ir_iota_along(g, I64, rest, 0, 3), ir_iota_along(g, I64, first, 1, 3));
  x = transform_columns(g, rotate(g, x, steps, sym_int(g, length), direction), direction);
  return ir_flatten(g, ir_move_axis(g, x, 1, 2), 1, 3);
}

// As jk = (j^2 + k^2 - (k - j)^2) / 2, the transform is a convolution between two chirps.
static Node *transform_by_chirp(Graph *g, Node *x, int64_t padded, int direction) {
  Sym *length = ir_dim(g, x, 1), *period = sym_times(g, length, 2), *size = sym_int(g, padded);
  Node *place = ir_iota_along(g, I64, length, 1, 3), *squares = ir_mul(g, place, place);
  Node *lag = ir_iota_along(g, I64, size, 1, 3);
  lag = ir_binary(g, OP_MIN, lag, ir_sub(g, ir_sym(g, I64, size), lag));
  Node *reached = ir_cast(g, ir_binary(g, OP_LT, lag, ir_sym(g, I64, length)), x->dtype);
  Node *filter = rotate(g, ir_with(g, OP_DIV, reached, (double)padded), ir_mul(g, lag, lag), period,
                        -direction);
  filter = transform(g, filter, FORWARD);
  x = transform(g, with_length(g, rotate(g, x, squares, period, direction), 1, size), FORWARD);
  x = transform(g, complex_product(g, x, ir_part(g, filter, 2, 0, 1), ir_part(g, filter, 2, 1, 1)),
                INVERSE);
  return rotate(g, with_length(g, x, 1, length), squares, period, direction);
}

// A factor of `length` for a direct transform, or 0.
static int64_t short_factor(int64_t length) {
  for (int64_t factor = RADIX; factor > 1; factor--)
    if (length % factor == 0) return factor;
  for (int64_t factor = RADIX + 1; factor <= MAX_DIRECT; factor++)
    if (length % factor == 0) return factor;
  return 0;
}

// Without the inverse's division by the length.
static Node *transform(Graph *g, Node *x, int direction) {
  Sym *size = ir_dim(g, x, 1);
  int64_t power = 1;
  while (guard_less(g, sym_int(g, power), size)) power *= 2;
  if (!sym_is_constant(size) && !guard_is(g, size, power))
    return transform_by_chirp(g, x, 2 * power, direction);
  int64_t length = guard_value(g, size), factor = short_factor(length);
  if (length <= MAX_DIRECT) return transform_directly(g, x, length, direction);
  return factor ? transform_by_factor(g, x, length, factor, direction)
                : transform_by_chirp(g, x, 2 * power, direction);
}

// Along the last axis but one, of any rank.
static Node *transform_signals(Graph *g, Node *x, int direction) {
  Shape shape = x->shape;
  shape.dim[shape.rank - 1] = sym_int(g, 2);
  if (shape_is_empty(&shape)) return ir_full(g, x->dtype, shape, 0);
  return ir_reshape(g, transform(g, ir_flatten(g, x, 0, shape.rank - 2), direction), shape);
}

static Sym *one_side(Graph *g, Sym *length) {
  return sym_plus(g, sym_div(g, length, sym_int(g, 2)), 1);
}

static void require_signal(Graph *g, const Node *x) {
  if (ir_rank(x) < 2 || !(guard_is(g, ir_dim(g, x, -1), 1) || guard_is(g, ir_dim(g, x, -1), 2)))
    ir_fail(g, "the signal has shape %s, not [.., length, 1 or 2]", shape_text(g, &x->shape));
}

static Sym *require_positive(Graph *g, const char *name, Sym *value) {
  if (guard_less(g, value, sym_int(g, 1)) || guard_less(g, sym_int(g, MAX_DIMENSION), value))
    ir_fail(g, "%s is %" PRId64, name, value->value);
  return value;
}

// One side of a spectrum, with each bin counted as often as it occurs in the whole. The real part
// of its inverse transform is that of the whole.
static Node *count_mirrored(Graph *g, Node *x, Sym *length) {
  Sym *bins = one_side(g, length);
  Node *twice = ir_with(g, OP_MUL, ir_iota_along(g, I64, bins, 0, 2), 2);
  Node *mirrored = ir_cast(g, ir_binary(g, OP_REM, twice, ir_sym(g, I64, length)), BOOL);
  return ir_mul(g, with_length(g, x, -2, bins),
                ir_with(g, OP_ADD, ir_cast(g, mirrored, x->dtype), 1));
}

static void lower_dft(Lowering *l) {
  bool inverse = attr_int(l, "inverse", 0), onesided = attr_int(l, "onesided", 0);
  int64_t axis = l->version < 20 ? attr_int(l, "axis", 1) : -2;
  claim(l);
  Graph *g = l->g;
  Node *x = ir_widen(g, input(l, 0));
  require_signal(g, x);
  int at = ir_axis(g, has_input(l, 2) ? read_int(l, input(l, 2)) : axis, ir_rank(x));
  if (at == ir_rank(x) - 1) ir_fail(g, "axis %d holds the parts of complex numbers", at);
  Sym *length = ir_dim(g, x, at);
  if (inverse && onesided) length = sym_times(g, sym_plus(g, length, -1), 2);
  length = require_positive(g, "the length", has_input(l, 1) ? read_sym(l, input(l, 1)) : length);
  x = ir_move_axis(g, x, at, -2);
  if (inverse && onesided) x = count_mirrored(g, x, length);
  Node *y = transform_signals(g, with_length(g, x, -2, length), inverse ? INVERSE : FORWARD);
  if (onesided) y = inverse ? ir_part(g, y, -1, 0, 1) : with_length(g, y, -2, one_side(g, length));
  if (inverse) y = ir_div(g, y, ir_sym(g, y->dtype, length));
  output(l, 0, ir_move_axis(g, ir_cast(g, y, input(l, 0)->dtype), -2, at));
}

static void lower_stft(Lowering *l) {
  bool onesided = attr_int(l, "onesided", 1);
  claim(l);
  Graph *g = l->g;
  Node *x = ir_widen(g, input(l, 0)), *window = optional_input(l, 2);
  if (ir_rank(x) == 2) x = ir_unsqueeze(g, x, 2);  // as PyTorch exports a real signal
  require_signal(g, x);
  Sym *step = require_positive(g, "frame_step", read_sym(l, input(l, 1))), *size = ir_dim(g, x, -2);
  Sym *length = has_input(l, 3) ? read_sym(l, input(l, 3)) : window ? ir_size(g, window) : size;
  require_positive(g, "frame_length", length);
  if (window && !shape_guard_equal(g, &window->shape, &SHAPE(length)))
    ir_fail(g, "the window has shape %s, but frame_length is %" PRId64,
            shape_text(g, &window->shape), length->value);
  if (guard_less(g, size, length))
    ir_fail(g, "a frame of %" PRId64 " is longer than the signal of %" PRId64, length->value,
            size->value);
  Sym *frames = sym_plus(g, sym_div(g, sym_sub(g, size, length), step), 1);
  x = ir_windows(g, x, -2, frames, length, step, sym_int(g, 1));
  if (window) x = ir_mul(g, x, ir_unsqueeze(g, ir_widen(g, window), 1));
  Node *y = transform_signals(g, x, FORWARD);
  if (onesided) y = with_length(g, y, -2, one_side(g, length));
  output(l, 0, ir_cast(g, y, input(l, 0)->dtype));
}

enum { HANN, HAMMING, BLACKMAN };

static void lower_window(Lowering *l) {
  // Of 1, cos(angle) and cos(2 angle).
  static const double factors[][3] = {
      [HANN] = {0.5, -0.5}, [HAMMING] = {25.0 / 46, -21.0 / 46}, [BLACKMAN] = {0.42, -0.5, 0.08}};
  bool periodic = attr_int(l, "periodic", 1);
  attr_ignore(l, "output_datatype");  // it is the type of the output
  claim(l);
  Graph *g = l->g;
  DType type = output_type(l, 0) == F64 ? F64 : F32;
  Sym *size = read_sym(l, input(l, 0));
  Node *turns = ir_div(g, ir_iota(g, type, size), ir_sym(g, type, sym_plus(g, size, periodic - 1)));
  Node *y = ir_float(g, type, factors[l->variant][0]);
  for (int i = 1; i < 3 && factors[l->variant][i] != 0; i++) {
    Node *wave = ir_unary(g, OP_COS, ir_with(g, OP_MUL, turns, i * TAU));
    y = ir_add(g, y, ir_with(g, OP_MUL, wave, factors[l->variant][i]));
  }
  output(l, 0, ir_cast(g, y, output_type(l, 0)));
}

static double read_hertz(Lowering *l, int index, const char *name) {
  int count;
  const double *hertz = read_doubles(l, input(l, index), &count);
  if (count != 1 || !(*hertz >= 0)) ir_fail(l->g, "%s is not one frequency", name);
  return *hertz;
}

// Triangles between corners that are evenly spaced in mels, and rounded down to whole bins.
static void lower_mel_weight_matrix(Lowering *l) {
  attr_ignore(l, "output_datatype");  // it is the type of the output
  claim(l);
  Graph *g = l->g;
  int64_t bands = read_int(l, input(l, 0));
  int64_t length = guard_value(g, require_positive(g, "dft_length", read_sym(l, input(l, 1))));
  int64_t rate = guard_value(g, require_positive(g, "sample_rate", read_sym(l, input(l, 2))));
  double edges[2];
  edges[0] = read_hertz(l, 3, "lower_edge_hertz");
  edges[1] = read_hertz(l, 4, "upper_edge_hertz");
  if (bands < 0 || bands > MAX_HOST_ELEMENTS)
    ir_refuse(g, "num_mel_bins is %" PRId64 ", not from 0 to %d", bands, MAX_HOST_ELEMENTS);
  int64_t bins = length / 2 + 1, *corners = NEW(g->arena, int64_t, bands + 2);
  if ((double)(length + 1) * fmax(edges[0], edges[1]) / (double)rate >= (double)bins + 1)
    ir_fail(g, "an edge lies above half of the sample rate, %" PRId64, rate);
  double low = log1p(edges[0] / 700), step = (log1p(edges[1] / 700) - low) / (double)(bands + 2);
  for (int64_t i = 0; i < bands + 2; i++) {
    double hertz = i ? 700 * expm1(low + (double)i * step) : edges[0];
    corners[i] = (int64_t)((double)(length + 1) * hertz / (double)rate);
  }
  DType type = output_type(l, 0) == F64 ? F64 : F32;
  Node *table = ir_table(g, I64, SHAPE(sym_int(g, bands + 2)), corners);
  Node *peak = ir_part(g, table, 0, 1, bands), *bin = ir_iota_along(g, I64, sym_int(g, bins), 0, 2);
  Node *foot = ir_select(g, ir_binary(g, OP_LT, bin, peak), ir_part(g, table, 0, 0, bands),
                         ir_part(g, table, 0, 2, bands));
  Node *slope =
      ir_div(g, ir_cast(g, ir_sub(g, bin, foot), type), ir_cast(g, ir_sub(g, peak, foot), type));
  Node *y =
      ir_select(g, ir_binary(g, OP_EQ, foot, peak),
                ir_cast(g, ir_binary(g, OP_EQ, bin, peak), type), ir_with(g, OP_MAX, slope, 0));
  output(l, 0, ir_cast(g, y, output_type(l, 0)));
}

const OnnxOp signal_ops[] = {
    {"", "DFT", 17, OPSET_REVIEWED, 3, lower_dft},
    {"", "STFT", 17, OPSET_REVIEWED, 4, lower_stft},
    {"", "HannWindow", 17, OPSET_REVIEWED, 1, lower_window, HANN},
    {"", "HammingWindow", 17, OPSET_REVIEWED, 1, lower_window, HAMMING},
    {"", "BlackmanWindow", 17, OPSET_REVIEWED, 1, lower_window, BLACKMAN},
    {"", "MelWeightMatrix", 17, OPSET_REVIEWED, 5, lower_mel_weight_matrix},
    {0},
};
