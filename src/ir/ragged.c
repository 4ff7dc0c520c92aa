#include "ir/ragged.h"

// For each of `count` items, which of the runs that stop at `ends` it is in.
static Node *owners(Graph *g, Node *ends, Sym *count) {
  Node *passed = ir_cast(g, ir_binary(g, OP_LE, ends, ir_iota_along(g, I64, count, 0, 2)), I32);
  passed = ir_cast(g, ir_flatten(g, ir_reduce(g, OP_ADD, passed, axis_bit(1)), 0, 2), I64);
  return clamp_index(g, passed, ir_dim(g, ends, 0));
}

Ragged ragged_of_bounds(Graph *g, Node *bounds, Sym *tokens) {
  if (ir_rank(bounds) != 1 || !guard_less(g, sym_int(g, 1), ir_dim(g, bounds, 0)))
    ir_fail(g, "the cumulative lengths have shape %s in place of [sequences + 1]",
            shape_text(g, &bounds->shape));
  Sym *zero = sym_int(g, 0), *one = sym_int(g, 1), *count = sym_plus(g, ir_dim(g, bounds, 0), -1);
  Node *total = ir_sym(g, I64, tokens), *place = ir_iota(g, I64, ir_dim(g, bounds, 0));
  bounds = ir_cast(g, bounds, I64);
  Node *is_last = ir_binary(g, OP_EQ, place, ir_sym(g, I64, count));
  Node *least =
      ir_concat2(g, ir_full(g, I64, SHAPE(one), 0), ir_slice(g, bounds, 0, zero, count, 1), 0);
  least = ir_select(g, is_last, total, ir_with(g, OP_MAX, least, 0));
  Node *most = ir_select(g, ir_cast(g, place, BOOL), total, ir_int(g, I64, 0));
  Node *ok =
      ir_binary(g, OP_AND, ir_binary(g, OP_LE, least, bounds), ir_binary(g, OP_LE, bounds, most));
  bounds = ir_check(g, bounds, ok, 0,
                    "the cumulative lengths do not rise from 0 to the number of tokens", tokens);
  Node *starts = ir_slice(g, bounds, 0, zero, count, 1);
  Node *ends = ir_slice(g, bounds, 0, one, count, 1), *sequence = owners(g, ends, tokens);
  Node *offset = ir_sub(g, ir_iota(g, I64, tokens), ir_gather(g, starts, sequence, 0));
  return (Ragged){starts, ir_with(g, OP_MAX, ir_sub(g, ends, starts), 0), sequence,
                  ir_with(g, OP_MAX, offset, 0)};
}

Tiles ragged_tiles(Graph *g, const Ragged *r) {
  return ragged_tiles_of(g, r, sym_ceil_div(g, ir_dim(g, r->sequence, 0), ir_dim(g, r->counts, 0)));
}

Tiles ragged_tiles_of(Graph *g, const Ragged *r, Sym *width) {
  Sym *tokens = ir_dim(g, r->sequence, 0), *sequences = ir_dim(g, r->counts, 0);
  Sym *spare = sym_plus(g, width, -1);
  if (sym_is(width, 1)) {
    Node *each = ir_iota(g, I64, tokens);
    return (Tiles){r->sequence, ir_unsqueeze(g, r->offset, 1), ir_unsqueeze(g, each, 1), each};
  }
  Sym *count = sym_div(g, sym_add(g, tokens, sym_mul(g, sequences, spare)), width);
  Node *step = ir_sym(g, I64, width);
  Node *own = ir_div(g, ir_add(g, r->counts, ir_sym(g, I64, spare)), step);
  Node *ends = ir_cast(g, ir_cumulate(g, OP_ADD, ir_cast(g, own, I32), 0, false, false), I64);
  Node *firsts = ir_sub(g, ends, own), *sequence = owners(g, ends, count);
  Node *before = ir_sub(g, ir_iota(g, I64, count), ir_gather(g, firsts, sequence, 0));
  Node *offset = ir_add(g, ir_unsqueeze(g, ir_mul(g, before, step), 1), ir_iota(g, I64, width));
  Node *token = ir_add(g, ir_unsqueeze(g, ir_gather(g, r->starts, sequence, 0), 1), offset);
  Node *place = ir_add(g, ir_mul(g, ir_gather(g, firsts, r->sequence, 0), step), r->offset);
  return (Tiles){sequence, offset, clamp_index(g, token, tokens),
                 clamp_index(g, place, sym_mul(g, count, width))};
}
