// Builders of the primitive nodes. They check their operands, raising if those do not fit, infer
// the type and shape, and fold. Axes may be negative. ops.def gives each operation's meaning.
#pragma once

#include "ir/by_node.h"

// ---- Leaves

Node *ir_arg(Graph *g, DType dtype, Shape shape);  // a new one at each call
Node *ir_constant(Graph *g, DType dtype, Shape shape, Constant *data);
Node *ir_table(Graph *g, DType dtype, Shape shape, const void *elements);  // static; it is copied
Node *ir_host(Graph *g, DType dtype, Shape shape, Sym **elements);         // static
Node *ir_scalar(Graph *g, DType dtype, Scalar value);
Node *ir_float(Graph *g, DType dtype, double value);  // a scalar of any type
Node *ir_int(Graph *g, DType dtype, int64_t value);
Node *ir_sym(Graph *g, DType dtype, Sym *value);  // an integer Sym as a scalar of any type
Node *ir_full(Graph *g, DType dtype, Shape shape, double value);
Node *ir_iota(Graph *g, DType dtype, Sym *count);
Node *ir_iota_along(Graph *g, DType dtype, Sym *count, int axis, int rank);  // 1 on other axes

// Whether `x` is one constant element, perhaps broadcast; if so, its value as a double.
bool ir_as_number(const Node *x, double *out_value);
bool ir_is_number(const Node *x, double value);

// ---- Elementwise

Node *ir_unary(Graph *g, Op op, Node *x);
Node *ir_binary(Graph *g, Op op, Node *a, Node *b);
Node *ir_with(Graph *g, Op op, Node *a, double b);  // with a number, in the type of `a`
Node *ir_select(Graph *g, Node *condition, Node *if_true, Node *if_false);
Node *ir_cast(Graph *g, Node *x, DType dtype);
Node *ir_bitcast(Graph *g, Node *x, DType dtype);
Node *ir_widen(Graph *g, Node *x);  // half precision to float32; other types as they are

static inline Node *ir_add(Graph *g, Node *a, Node *b) { return ir_binary(g, OP_ADD, a, b); }
static inline Node *ir_sub(Graph *g, Node *a, Node *b) { return ir_binary(g, OP_SUB, a, b); }
static inline Node *ir_mul(Graph *g, Node *a, Node *b) { return ir_binary(g, OP_MUL, a, b); }
static inline Node *ir_div(Graph *g, Node *a, Node *b) { return ir_binary(g, OP_DIV, a, b); }
static inline Node *ir_is_nan(Graph *g, Node *x) {
  return ir_unary(g, OP_NOT, ir_binary(g, OP_EQ, x, x));
}

// ---- Checks. Every index and divisor from a user's data passes one.

// Integers `x` where `ok`. Elsewhere `harmless`, and the run fails with "<what> (found <value>)",
// naming the model's node. `what` is a string literal. `limit`, if any, joins the message.
Node *ir_check(Graph *g, Node *x, Node *ok, int64_t harmless, const char *what, Sym *limit);
// Indices from -size to size - 1, as int64 from 0.
Node *ir_check_index(Graph *g, Node *indices, Sym *size);
Node *ir_check_divisor(Graph *g, Node *x);  // floats pass unchecked
// The message of a check that has failed on `value`.
MUST_USE Status check_failure(const char *what, int64_t value, int64_t limit);

// ---- Views and data movement

Node *ir_reshape(Graph *g, Node *x, Shape shape);
Node *ir_reshape_named(Graph *g, Node *x, Shape shape, const char *name);  // for the message
Node *ir_flatten(Graph *g, Node *x, int from, int to);  // axes from..to-1 as one; none add a 1
Node *ir_unsqueeze(Graph *g, Node *x, int64_t axis);
Node *ir_squeeze(Graph *g, Node *x, uint32_t axes);  // a bit set
Node *ir_with_rank(Graph *g, Node *x, int rank);     // with leading 1s
Node *ir_broadcast(Graph *g, Node *x, Shape shape);
Node *ir_transpose(Graph *g, Node *x, const int64_t *perm);
Node *ir_move_axis(Graph *g, Node *x, int64_t from, int64_t to);
// `count` elements along `axis`, all of which must exist.
Node *ir_slice(Graph *g, Node *x, int64_t axis, Sym *start, Sym *count, int64_t step);
Node *ir_part(Graph *g, Node *x, int64_t axis, int64_t start, int64_t count);
Node *ir_flip(Graph *g, Node *x, int64_t axis);
// `count` windows of `size` taps, all of which must exist.
Node *ir_windows(Graph *g, Node *x, int64_t axis, Sym *count, Sym *size, Sym *stride,
                 Sym *dilation);
Node *ir_concat(Graph *g, Node **parts, int count, int64_t axis);
Node *ir_concat2(Graph *g, Node *a, Node *b, int64_t axis);
// Negative amounts crop. `value` is a scalar, or NULL for zero.
Node *ir_pad(Graph *g, Node *x, int64_t axis, Sym *before, Sym *after, Node *value);
Node *ir_gather(Graph *g, Node *x, Node *indices, int64_t axis);  // indices known to be in range

// ---- Combining. `combine` is OP_ADD, OP_MUL, OP_MIN or OP_MAX.

static inline uint32_t axis_bit(int axis) { return (uint32_t)1 << axis; }
static inline uint32_t axes_from(int first, int end) { return axis_bit(end) - axis_bit(first); }

Node *ir_reduce(Graph *g, Op combine, Node *x, uint32_t axes);
Node *ir_mean(Graph *g, Node *x, uint32_t axes);
Node *ir_argmax(Graph *g, Node *x, int64_t axis, bool smallest);
Node *ir_cumulate(Graph *g, Op combine, Node *x, int64_t axis, bool reverse, bool exclusive);
Node *ir_argsort(Graph *g, Node *x, int64_t axis);
// `combine` may also be SCATTER_REPLACE. The indices are known to be in range.
#define SCATTER_REPLACE OP_SELECT
Node *ir_scatter(Graph *g, Op combine, Node *x, Node *indices, Node *updates);
// For indices that repeat only within each run of `group`, which some back ends gain from.
Node *ir_scatter_groups(Graph *g, Op combine, Node *x, Node *indices, Node *updates, Sym *group);
Node *ir_matmul(Graph *g, Node *a, Node *b);  // as numpy's, vectors included

// ---- Regions and effects

// One trip of a loop. It replaces each of `values`: first the carried ones, which keep their type
// and shape, then the stacked ones. It may use any node from outside. `index` is an int64 scalar.
typedef void LoopBody(Graph *g, void *context, Node *index, Node **values);

// Runs `body` `trips` times. `values` holds `carried` initial values and room for `stacked` more,
// and receives the results. The body has no effects.
void ir_loop(Graph *g, Sym *trips, Node **values, int carried, int stacked, LoopBody *body,
             void *context);

Node *ir_pick(Graph *g, Node *several, int result, DType dtype, Shape shape);
Node *ir_token(Graph *g);
// Declares that `x`, which takes the current token, is an effect.
Node *ir_effect(Graph *g, Node *x);
