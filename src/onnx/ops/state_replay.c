// Rebuilds a recurrent state after speculative decoding has kept some of its tokens. The operands
// are flat backings, and a descriptor on the host says where in them each tensor lies. Its fields
// stay symbolic, so one plan serves every row and every number of kept tokens.
#include <inttypes.h>

#include "onnx/registry.h"

enum { SOURCE, CAPTURE, DESTINATION, METADATA };

// `names` end with NULL. The fields from `first_positive` to before `end_positive` cannot be 0.
static Sym **descriptor(Lowering *l, const char *const *names, int first_positive,
                        int end_positive) {
  Graph *g = l->g;
  Syms fields = read_syms(l, input(l, METADATA));
  int count = 0;
  while (names[count]) count++;
  if (fields.count != count) ir_fail(g, "metadata has %d fields, not %d", fields.count, count);
  for (int i = 0; i < count; i++) {
    Sym *field = fields.items[i], *least = sym_int(g, i >= first_positive && i < end_positive);
    if (guard_less(g, field, least) || guard_less(g, sym_int(g, UINT32_MAX), field))
      ir_fail(g, "%s is %" PRId64, names[i], field->value);
  }
  if (guard_less(g, fields.items[count - 2], fields.items[count - 1]))
    ir_fail(g, "kept_count is %" PRId64 ", and capacity only %" PRId64,
            fields.items[count - 1]->value, fields.items[count - 2]->value);
  return fields.items;
}

static Sym *checked_size(Lowering *l, int backing, Sym *offset, const Shape *shape) {
  static const char *const names[] = {"source", "capture", "destination"};
  Graph *g = l->g;
  if (ir_rank(input(l, backing)) != 1) ir_fail(g, "the %s backing is no vector", names[backing]);
  Sym *size = shape_product(g, shape, 0, shape->rank), *room = ir_dim(g, input(l, backing), 0);
  if (guard_less(g, room, sym_add(g, offset, size)))
    ir_fail(g, "shape %s at element %" PRId64 " passes the end of the %s backing, at %" PRId64,
            shape_text(g, shape), offset->value, names[backing], room->value);
  return size;
}

static Node *read_at(Lowering *l, int backing, Sym *offset, Shape shape) {
  Sym *size = checked_size(l, backing, offset, &shape);
  return ir_reshape(l->g, ir_slice(l->g, input(l, backing), 0, offset, size, 1), shape);
}

// A scatter, which works in place when the output is bound to the destination.
static void write_at(Lowering *l, Sym *offset, Node *state) {
  Graph *g = l->g;
  Sym *size = checked_size(l, DESTINATION, offset, &state->shape);
  Node *places = ir_add(g, ir_iota(g, I64, size), ir_sym(g, I64, offset));
  output(l, 0,
         ir_scatter(g, SCATTER_REPLACE, input(l, DESTINATION), places,
                    ir_reshape(g, state, SHAPE(size))));
}

static void lower_conv_replay(Lowering *l) {
  static const char *const names[] = {"source_offset_bytes",
                                      "destination_offset_bytes",
                                      "capture_offset_bytes",
                                      "batch_size",
                                      "channels",
                                      "history_width",
                                      "capacity",
                                      "kept_count",
                                      NULL};
  claim(l);
  Graph *g = l->g;
  Sym **field = descriptor(l, names, 4, 5), *offsets[3];
  Sym *batch = field[3], *channels = field[4], *width = field[5], *kept = field[7];
  Sym *element = sym_int(g, dtype_size(input_type(l, SOURCE)));
  for (int i = 0; i < COUNT_OF(offsets); i++) {
    if (!guard_is(g, sym_mod(g, field[i], element), 0))
      ir_fail(g, "%s is %" PRId64 ", inside an element", names[i], field[i]->value);
    offsets[i] = sym_div(g, field[i], element);
  }
  Node *history = read_at(l, SOURCE, offsets[0], SHAPE(batch, channels, width));
  Node *inputs = read_at(l, CAPTURE, offsets[2], SHAPE(batch, field[6], channels));
  Node *all = ir_concat2(g, history, ir_move_axis(g, inputs, 1, 2), 2);
  write_at(l, offsets[1], ir_slice(g, all, 2, kept, width, 1));
}

// Each has an axis for the tokens, and then broadcasts to [heads, value size, key size].
typedef struct {
  Node *gates, *keys, *updates;
} Transitions;

static void replay_token(Graph *g, void *context, Node *index, Node **state) {
  const Transitions *t = context;
  Node *written = ir_mul(g, ir_gather(g, t->keys, index, 0), ir_gather(g, t->updates, index, 0));
  *state = ir_add(g, ir_mul(g, *state, ir_gather(g, t->gates, index, 0)), written);
}

static void lower_delta_replay(Lowering *l) {
  static const char *const names[] = {"source_offset",
                                      "destination_offset",
                                      "decay_offset",
                                      "key_offset",
                                      "delta_offset",
                                      "Hv",
                                      "Dv",
                                      "Dk",
                                      "Hk",
                                      "capacity",
                                      "kept_count",
                                      NULL};
  claim(l);
  Graph *g = l->g;
  Sym **field = descriptor(l, names, 5, 11), *one = sym_int(g, 1);
  Sym *heads = field[5], *value_size = field[6], *key_size = field[7], *capacity = field[9];
  Node *state = read_at(l, SOURCE, field[0], SHAPE(heads, value_size, key_size));
  bool by_channel = guard_equal(g, sym_sub(g, field[3], field[2]),
                                sym_mul(g, sym_mul(g, capacity, heads), key_size));
  Node *keys = read_at(l, CAPTURE, field[3], SHAPE(capacity, field[8], one, key_size));
  Node *key_heads =
      ir_div(g, ir_mul(g, ir_iota(g, I64, heads), ir_sym(g, I64, field[8])), ir_sym(g, I64, heads));
  Transitions t = {
      read_at(l, CAPTURE, field[2], SHAPE(capacity, heads, one, by_channel ? key_size : one)),
      ir_gather(g, keys, key_heads, 1),
      read_at(l, CAPTURE, field[4], SHAPE(capacity, heads, value_size, one))};
  ir_loop(g, field[10], &state, 1, 0, replay_token, &t);
  write_at(l, field[1], state);
}

const OnnxOp state_replay_ops[] = {
    {MICROSOFT, "ConvStateReplay", 1, 1, 4, lower_conv_replay},
    {MICROSOFT, "GatedDeltaNetStateReplay", 1, 1, 4, lower_delta_replay},
    {0},
};
