// Sequences and optionals. They are lists of nodes while tracing, and cost the device nothing.
#include <inttypes.h>

#include "onnx/indexing.h"
#include "onnx/registry.h"
#include "onnx/sequences.h"

// Each part of a split is a node of its own.
enum { MAX_PARTS = 1 << 18 };

static void lower_construct(Lowering *l) {
  attr_ignore(l, "dtype");  // it is the type of the output
  claim(l);
  Node **items = NEW(l->g->arena, Node *, input_count(l));
  for (int i = 0; i < input_count(l); i++) items[i] = input(l, i);
  output_value(l, 0, (Value){VALUE_SEQUENCE, input_count(l), items});
}

static void lower_length(Lowering *l) {
  claim(l);
  output(l, 0, ir_sym(l->g, I64, sequence_length(l->g, sequence_input(l, 0))));
}

// The position in input `index`, counted from 0; by default the last one that is allowed.
static Sym *position_input(Lowering *l, int index, bool may_be_end) {
  Graph *g = l->g;
  Sym *length = sequence_length(g, sequence_input(l, 0)),
      *last = sym_plus(g, length, may_be_end - 1);
  Sym *given = has_input(l, index) ? read_sym(l, input(l, index)) : last;
  if (guard_less(g, last, given) || guard_less(g, given, sym_times(g, length, -1)))
    ir_fail(g, "position %" PRId64 " is outside a sequence of length %" PRId64, given->value,
            length->value);
  return guard_negative(g, given) ? sym_add(g, given, length) : given;
}

static void lower_at(Lowering *l) {
  claim(l);
  output(l, 0, sequence_at(l->g, sequence_input(l, 0), position_input(l, 1, false)));
}

static void lower_insert(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  Value sequence = sequence_input(l, 0);
  Sym *position = position_input(l, 2, true);
  if (guard_equal(g, position, sequence_length(g, sequence))) {
    output_value(l, 0, sequence_append(g, sequence, input(l, 1)));
    return;
  }
  sequence = sequence_append(g, sequence_open(g, sequence), input(l, 1));
  int64_t at = guard_value(g, position);
  for (int i = sequence.count - 1; i > at; i--) sequence.items[i] = sequence.items[i - 1];
  sequence.items[at] = input(l, 1);
  output_value(l, 0, sequence);
}

static void lower_erase(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  int64_t at = guard_value(g, position_input(l, 1, false));
  Value sequence = sequence_open(g, sequence_input(l, 0));
  Node **items = NEW(g->arena, Node *, sequence.count - 1);
  for (int i = 0; i < sequence.count - 1; i++) items[i] = sequence.items[i + (i >= at)];
  output_value(l, 0, (Value){VALUE_SEQUENCE, sequence.count - 1, items});
}

// Parts of `size`, of which the last may be smaller.
static Syms chunk_sizes(Graph *g, Sym *whole, Sym *size) {
  if (guard_less(g, size, sym_int(g, 1))) ir_fail(g, "the size of a part is %" PRId64, size->value);
  size = sym_min(g, size, sym_int(g, MAX_DIMENSION));
  int64_t count = guard_value(g, sym_ceil_div(g, whole, size));
  if (count > MAX_PARTS)
    ir_refuse(g, "%" PRId64 " parts are past the limit of %d", count, MAX_PARTS);
  Syms sizes = {(int)count, NEW(g->arena, Sym *, count)};
  for (int i = 0; i < count; i++)
    sizes.items[i] = i + 1 < count ? size : sym_sub(g, whole, sym_times(g, size, i));
  return sizes;
}

static void lower_split_to_sequence(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 0);
  bool keeps_axis = attr_int(l, "keepdims", 1);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *split = optional_input(l, 1);
  Syms sizes = split && ir_rank(split)
                   ? read_syms(l, split)
                   : chunk_sizes(g, ir_dim(g, x, axis), split ? read_sym(l, split) : sym_int(g, 1));
  Node **parts = split_parts(g, x, axis, sizes);
  for (int i = 0; !split && !keeps_axis && i < sizes.count; i++)
    parts[i] = ir_squeeze(g, parts[i], axis_bit(ir_axis(g, axis, ir_rank(x))));
  output_value(l, 0, (Value){VALUE_SEQUENCE, sizes.count, parts});
}

static void lower_concat_from_sequence(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 0);
  bool stacks = attr_int(l, "new_axis", 0);
  claim(l);
  Graph *g = l->g;
  Value sequence = sequence_open(g, sequence_input(l, 0));
  Node **parts = NEW(g->arena, Node *, sequence.count);
  for (int i = 0; i < sequence.count; i++)
    parts[i] = stacks ? ir_unsqueeze(g, sequence.items[i], axis) : sequence.items[i];
  output(l, 0, ir_concat(g, parts, sequence.count, axis));
}

static void lower_optional(Lowering *l) {
  attr_ignore(l, "type");  // it is the type of the output
  claim(l);
  output_value(l, 0, input_value(l, 0));
}

static void lower_has_element(Lowering *l) {
  claim(l);
  output(l, 0, ir_int(l->g, BOOL, input_value(l, 0).kind != VALUE_NONE));
}

static void lower_get_element(Lowering *l) {
  claim(l);
  if (input_value(l, 0).kind == VALUE_NONE) ir_fail(l->g, "the optional is empty");
  output_value(l, 0, input_value(l, 0));
}

#define ANY_VALUE .flags = (TAKES_SEQUENCES | TAKES_STORAGE)

const OnnxOp sequence_ops[] = {
    {"", "SequenceEmpty", 11, OPSET_REVIEWED, 0, lower_construct, ANY_VALUE},
    {"", "SequenceConstruct", 11, OPSET_REVIEWED, ANY_COUNT, lower_construct, ANY_VALUE},
    {"", "SequenceLength", 11, OPSET_REVIEWED, 1, lower_length, ANY_VALUE},
    {"", "SequenceAt", 11, OPSET_REVIEWED, 2, lower_at, ANY_VALUE},
    {"", "SequenceInsert", 11, OPSET_REVIEWED, 3, lower_insert, ANY_VALUE},
    {"", "SequenceErase", 11, OPSET_REVIEWED, 2, lower_erase, ANY_VALUE},
    {"", "SplitToSequence", 11, OPSET_REVIEWED, 2, lower_split_to_sequence, ANY_VALUE},
    {"", "ConcatFromSequence", 11, OPSET_REVIEWED, 1, lower_concat_from_sequence, ANY_VALUE},
    {"", "Optional", 15, OPSET_REVIEWED, 1, lower_optional, ANY_VALUE},
    {"", "OptionalHasElement", 15, OPSET_REVIEWED, 1, lower_has_element, ANY_VALUE},
    {"", "OptionalGetElement", 15, OPSET_REVIEWED, 1, lower_get_element, ANY_VALUE},
    {0},
};
