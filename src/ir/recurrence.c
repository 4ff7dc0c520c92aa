#include "ir/recurrence.h"

// One direction of a layer.
typedef struct {
  const Recurrence *r;
  const CellVariant *variant;
  int direction;
  Sym *size;
} Pass;

static Node *usual_activation(Graph *g, const void *context, int direction, int which, Node *x) {
  (void)context, (void)direction;
  return ir_unary(g, which ? OP_TANH : OP_SIGMOID, x);
}

static Node *activate(Graph *g, const Pass *p, int which, Node *x) {
  return p->variant->activate(g, p->variant->context, p->direction, which, x);
}

static Node *of_direction(Graph *g, const Pass *p, Node *x, int axis) {
  return ir_squeeze(g, ir_part(g, x, axis, p->direction, 1), axis_bit(axis));
}

static Node *gates(Graph *g, const Pass *p, Node *x, int axis, int first, int count) {
  return ir_slice(g, x, axis, sym_times(g, p->size, first), sym_times(g, p->size, count), 1);
}

static Node *product(Graph *g, const Pass *p, Node *hidden, int first, int count) {
  if (p->variant->before_product) hidden = p->variant->before_product(g, hidden);
  return ir_linear(g, hidden, gates(g, p, of_direction(g, p, p->r->weight, 0), 0, first, count),
                   NULL);
}

static Node *one_minus(Graph *g, Node *x) { return ir_sub(g, ir_float(g, x->dtype, 1), x); }

// The gates are in the order input, output, forget, and then comes the candidate.
static Node *lstm_gate(Graph *g, const Pass *p, Node *sums, int which, Node *cell) {
  Node *sum = gates(g, p, sums, 1, which, 1), *peepholes = p->variant->peepholes;
  if (peepholes)
    sum =
        ir_add(g, sum, ir_mul(g, gates(g, p, of_direction(g, p, peepholes, 0), 0, which, 1), cell));
  return activate(g, p, 0, sum);
}

static void step_lstm(Graph *g, const Pass *p, Node *input, Node **state) {
  Node *sums = ir_add(g, input, product(g, p, state[0], 0, 4));
  Node *admitted = lstm_gate(g, p, sums, 0, state[1]);
  Node *kept = p->variant->coupled ? one_minus(g, admitted) : lstm_gate(g, p, sums, 2, state[1]);
  state[1] = ir_add(g, ir_mul(g, kept, state[1]),
                    ir_mul(g, admitted, activate(g, p, 1, gates(g, p, sums, 1, 3, 1))));
  state[0] = ir_mul(g, lstm_gate(g, p, sums, 1, state[1]), activate(g, p, 2, state[1]));
}

// The gates are in the order update, reset, and then comes the candidate.
static void step_gru(Graph *g, const Pass *p, Node *input, Node **state) {
  bool resets_state = p->variant->resets_state;
  Node *sums = product(g, p, state[0], 0, resets_state ? 2 : 3), *opened[2];
  for (int i = 0; i < 2; i++)
    opened[i] =
        activate(g, p, 0, ir_add(g, gates(g, p, input, 1, i, 1), gates(g, p, sums, 1, i, 1)));
  Node *recalled = resets_state
                       ? ir_add(g, product(g, p, ir_mul(g, opened[1], state[0]), 2, 1), state[1])
                       : ir_mul(g, opened[1], ir_add(g, gates(g, p, sums, 1, 2, 1), state[1]));
  Node *candidate = activate(g, p, 1, ir_add(g, gates(g, p, input, 1, 2, 1), recalled));
  state[0] =
      ir_add(g, ir_mul(g, one_minus(g, opened[0]), candidate), ir_mul(g, opened[0], state[0]));
}

static bool is_reversed(const Pass *p) { return p->direction || p->r->reverse; }

// Carries the state and `extra`, and stacks the state.
static void step(Graph *g, void *context, Node *index, Node **values) {
  const Pass *p = context;
  const Recurrence *r = p->r;
  Node *time = is_reversed(p)
                   ? ir_sub(g, ir_sym(g, I64, sym_plus(g, ir_dim(g, r->input, 0), -1)), index)
                   : index;
  Node *input = of_direction(g, p, ir_gather(g, r->input, time, 0), 1),
       *state[] = {values[0], values[1]};
  if (r->cell == CELL_LSTM) step_lstm(g, p, input, state);
  if (r->cell == CELL_GRU) step_gru(g, p, input, state);
  if (r->cell == CELL_RNN)
    state[0] = activate(g, p, 0, ir_add(g, input, product(g, p, state[0], 0, 1)));
  Node *is_inside = ir_binary(g, OP_LT, time, ir_unsqueeze(g, r->lengths, 1));
  for (int i = 0; i < 2; i++) values[i] = ir_select(g, is_inside, state[i], values[i]);
  values[2] = ir_select(g, is_inside, state[0], ir_float(g, state[0]->dtype, 0));
}

static Node *as_loops(Graph *g, const Recurrence *r) {
  static const CellVariant usual = {.activate = usual_activation};
  Node *directions[2];
  int count = (int)guard_value(g, ir_dim(g, r->hidden, 0));
  for (int i = 0; i < count; i++) {
    Pass pass = {r, r->variant ? r->variant : &usual, i, ir_dim(g, r->hidden, 2)};
    Node *values[3] = {of_direction(g, &pass, r->hidden, 0), of_direction(g, &pass, r->extra, 0)};
    if (shape_is_empty(&r->input->shape)) {
      values[2] = ir_full(g, r->input->dtype,
                          SHAPE(ir_dim(g, r->input, 0), ir_dim(g, r->input, 1), pass.size), 0);
    } else {
      ir_loop(g, ir_dim(g, r->input, 0), values, 2, 1, step, &pass);
    }
    Node *parts[] = {is_reversed(&pass) ? ir_flip(g, values[2], 0) : values[2],
                     ir_unsqueeze(g, values[0], 0), ir_unsqueeze(g, values[1], 0)};
    directions[i] = ir_unsqueeze(g, ir_concat(g, parts, 3, 0), 1);
  }
  return ir_concat(g, directions, count, 1);
}

Node *ir_recurrence(Graph *g, const Recurrence *r) {
  if (r->variant || shape_is_empty(&r->input->shape)) return as_loops(g, r);
  Shape shape = SHAPE(sym_plus(g, ir_dim(g, r->input, 0), 2));
  shape_extend(g, &shape, &r->hidden->shape, 0, 3);
  return ir_node(g, &(Node){OP_RECURRENCE, r->input->dtype, shape, 5,
                            (Node *[]){r->input, r->weight, r->hidden, r->extra, r->lengths},
                            .attrs.recurrence = {r->cell, r->reverse}});
}

Node *decompose_recurrence(Graph *g, Node *node) {
  Node **in = node->in;
  return as_loops(g, &(Recurrence){node->attrs.recurrence.cell, node->attrs.recurrence.reverse,
                                   in[0], in[1], in[2], in[3], in[4]});
}
