// Finds the gated delta rule and the selective scan in a loop that carries one state:
//
//   next = state * gates + written
//   written = any factors, or those times (value - sum(state * gates * keys))
//   output = any function of sum(next * queries)
//
// The body's other nodes are computed for all trips at once, before and after the fused node. A
// loop stays if that would keep something of the state's size for each trip.
#include <string.h>

#include "ir/gated_delta.h"
#include "ir/selective_scan.h"
#include "passes/all_trips.h"
#include "passes/factors.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

enum { MOST_STATE_AXES = 4, MOST_VIEWS = 8 };

typedef struct {
  Graph *g;
  Naming naming;
  const Node *loop;
  NodeMap values;  // of the body's nodes, for all trips
  Factor next;
  Factors gates, written;
  Factor target;  // the value of the delta rule, or without a node
  char key;       // the axis that the delta rule sums over
  Node *last_state;
} Scan;

static bool has(const char *names, char name) { return name && strchr(names, name); }

static Factors those(const Factors *all, char name, bool with) {
  Factors some = {0};
  for (int i = 0; i < all->count; i++)
    if (has(all->items[i].names, name) == with) some.items[some.count++] = all->items[i];
  return some;
}

// Whether `some` are among `all`, from which they are removed.
static bool take_away(Factors *all, const Factors *some) {
  for (int n = 0; n < some->count; n++) {
    const Factor *x = &some->items[n];
    int i = 0;
    while (i < all->count &&
           (all->items[i].node != x->node || strcmp(all->items[i].names, x->names) != 0))
      i++;
    if (i == all->count) return false;
    all->items[i] = all->items[--all->count];
  }
  return true;
}

// ---- The body

// Whether `sum` has `state` as a factor. Its axes then take the names that the state has.
static bool reads(Scan *s, Naming *n, Summation *sum, const Node *state) {
  const char *names = s->next.names, *own = sum->special.names;
  if (sum->special.node != state || strlen(own) != strlen(names) || !has(own, sum->summed))
    return false;
  for (int i = 0; names[i]; i++)
    if (!sym_same(name_size(n, own[i]), name_size(n, names[i]))) return false;
  summation_rename(n, sum, own, names);
  return true;
}

static bool match_correction(Scan *s, Factor difference, const Node *state) {
  Naming *n = &s->naming;
  Summation recall;
  if (difference.node->op != OP_SUB || AT(n->is_special, difference.node->in[0])) return false;
  s->target = factor_operand(n, difference, 0);
  Factor recalled = factor_operand(n, difference, 1);
  if (!summation_of(n, recalled, &recall) || !reads(s, n, &recall, state) ||
      strcmp(recall.names, recalled.names) != 0 || has(difference.names, recall.summed))
    return false;
  Factors keys = those(&s->written, s->key = recall.summed, true);
  return take_away(&recall.others, &s->gates) && take_away(&recall.others, &keys) &&
         !recall.others.count;
}

static bool match_update(Scan *s, const Node *state, int side) {
  Naming *n = &s->naming;
  Summation kept, written;
  if (!summation_of(n, factor_operand(n, s->next, side), &kept) || kept.special.node != state ||
      kept.summed || strcmp(kept.special.names, s->next.names) != 0 ||
      !summation_of(n, factor_operand(n, s->next, 1 - side), &written) || written.summed)
    return false;
  s->gates = kept.others, s->written = written.others;
  if (written.special.node && !match_correction(s, written.special, state)) return false;
  for (int i = 0; s->next.names[i]; i++)
    if (n->parts[s->next.names[i] - 'a']) return false;
  return true;
}

// ---- The fused nodes

static Node *placed(const Scan *s, Factor x, const char *order) {
  Node *value = AT(s->values, x.node);
  return value ? ir_cast(s->g, in_named_order(&s->naming, value, x.names, order), F32) : NULL;
}

static Node *filled(const Scan *s, double value, const char *order) {
  return ir_with_rank(s->g, ir_float(s->g, F32, value), 1 + (int)strlen(order));
}

static Node *product(const Scan *s, Factors factors, const char *order) {
  Node *all = filled(s, 1, order), *each[MOST_FACTORS];
  for (int i = 0; i < factors.count; i++) {
    if (!(each[i] = placed(s, factors.items[i], order))) return NULL;
    all = ir_mul(s->g, all, each[i]);
  }
  return outgrows(all, each, factors.count, shape_count_now(&s->next.node->shape)) ? NULL : all;
}

// In float32, of what cannot be negative; else NULL.
static Node *logarithm(Graph *g, Node *x, int depth) {
  double number;
  if (!x || depth > MOST_VIEWS) return NULL;
  x = without_precision_casts(x);
  if (x->op == OP_EXP) return ir_cast(g, x->in[0], F32);
  if (x->op == OP_SIGMOID || (ir_as_number(x, &number) && number >= 0))
    return ir_unary(g, OP_LOG, ir_cast(g, x, F32));
  Node *inner = op_info[x->op].class == CLASS_VIEW ? logarithm(g, x->in[0], depth + 1) : NULL;
  return inner ? ir_node(g, &(Node){x->op, F32, x->shape, 1, &inner, x->attrs}) : NULL;
}

static Node *total_decay(const Scan *s, const char *order) {
  Node *all = filled(s, 0, order);
  for (int i = 0; i < s->gates.count; i++) {
    Node *decay = logarithm(s->g, placed(s, s->gates.items[i], order), 0);
    if (!decay) return NULL;
    all = i ? ir_add(s->g, all, decay) : decay;
  }
  return all;
}

// The state's names but those of `without`, with dots before them up to `count`.
static const char *other_names(const Scan *s, const char *without, int count) {
  Text names = {s->g->arena};
  text_add(&names, "%s", "...");
  for (const char *name = s->next.names; *name; name++)
    if (!has(without, *name)) text_add(&names, "%c", *name);
  return names.chars + names.length - count;
}

static Node *initial_state(const Scan *s, const char *order) {
  Node *state =
      in_named_order(&s->naming, ir_unsqueeze(s->g, s->loop->in[0], 0), s->next.names, order);
  return ir_squeeze(s->g, state, axis_bit(0));
}

static void set_last_state(Scan *s, Node *state, const char *names) {
  state = in_named_order(&s->naming, ir_unsqueeze(s->g, state, 0), names, s->next.names);
  s->last_state = ir_reshape(s->g, state, s->next.node->shape);
}

// From [trips or 1, names.. or 1] to [batch, trips, heads, size].
static Node *by_batch(const Scan *s, Node *x, const char *order) {
  Graph *g = s->g;
  Shape shape = SHAPE(s->loop->attrs.loop.trips);
  for (; *order; order++) shape_push(g, &shape, name_size(&s->naming, *order));
  x = ir_move_axis(g, ir_broadcast(g, x, shape), 0, 1);
  return ir_flatten(g, x, 2, ir_rank(x) - 1);
}

// The last axis that only the values have, or 0.
static char value_axis(const Scan *s, const Summation *read) {
  char axis = 0;
  Factors rest = s->target.node ? s->written : those(&s->written, read->summed, true);
  for (const char *name = s->next.names; *name; name++)
    if (*name != read->summed && !those(&s->gates, *name, true).count &&
        !those(&read->others, *name, true).count && !those(&rest, *name, true).count)
      axis = *name;
  return axis;
}

// `reader` names the queries that share a head, or is a dot.
static Node *as_gated_delta(Scan *s, const Summation *read, char reader) {
  char key = read->summed, value = value_axis(s, read);
  if (!value || (s->target.node && key != s->key)) return NULL;
  const char *outer = other_names(s, (char[]){key, value, 0}, 2);
  char batch = outer[0], head = outer[1];
  const char by_key[] = {batch, head, key, 0}, by_value[] = {batch, head, value, 0};
  const char by_head[] = {batch, head, '.', 0}, by_reader[] = {batch, head, reader, key, 0};
  const char *by_gate = those(&s->gates, key, true).count ? by_key : by_head;
  Factors rest = those(&s->written, key, false);
  Node *in[] = {product(s, read->others, by_reader),
                product(s, those(&s->written, key, true), by_key),
                s->target.node ? placed(s, s->target, by_value) : product(s, rest, by_value),
                total_decay(s, by_gate), product(s, s->target.node ? rest : (Factors){0}, by_head)};
  const char *orders[] = {by_reader, by_key, by_value, by_gate, by_head};
  for (int i = 0; i < COUNT_OF(in); i++) {
    if (!in[i]) return NULL;
    in[i] = by_batch(s, in[i], orders[i]);
  }
  bool value_major = strchr(s->next.names, value) < strchr(s->next.names, key);
  const char state[] = {batch, head, (char)(value_major ? value : key),
                        (char)(value_major ? key : value), 0};
  Node *results[DELTA_RESULTS];
  ir_gated_delta(
      s->g,
      (GatedDelta){in[0], in[1], in[2], initial_state(s, state), in[3],
                   s->target.node ? in[4] : NULL, .scale = 1, .value_major = value_major},
      results);
  set_last_state(s, results[DELTA_STATE], state);
  return in_named_order(&s->naming, ir_move_axis(s->g, results[DELTA_OUTPUT], 1, 0),
                        (char[]){batch, head, reader, value, 0}, read->names);
}

static Node *as_selective_scan(Scan *s, const Summation *read) {
  Graph *g = s->g;
  char size = read->summed;
  const char *outer = other_names(s, (char[]){size, 0}, 3);
  const char *order = arena_format(g->arena, "%s%c", outer, size);
  Summation gate = {.others = s->gates};
  bool exponential = s->gates.count == 1 && s->gates.items->node->op == OP_EXP;
  if (exponential &&
      !summation_of(&s->naming, (Factor){s->gates.items->node->in[0], s->gates.items->names},
                    &gate))
    return NULL;
  Node *in[] = {[SCAN_STEP] = product(s, those(&gate.others, size, false), order),
                [SCAN_RATE] = product(s, those(&gate.others, size, true), order),
                [SCAN_VALUE] = product(s, those(&s->written, size, false), order),
                [SCAN_KEY] = product(s, those(&s->written, size, true), order),
                [SCAN_QUERY] = product(s, read->others, order),
                [SCAN_STATE] = initial_state(s, order)};
  for (int i = 0; i < COUNT_OF(in); i++)
    if (!in[i]) return NULL;
  Sym *trips = s->loop->attrs.loop.trips;
  Node *all = ir_selective_scan(g, trips, in, exponential);
  set_last_state(s, ir_slice(g, all, 0, trips, name_size(&s->naming, size), 1),
                 arena_format(g->arena, "%c%s", size, outer));
  return in_named_order(&s->naming, ir_slice(g, all, 0, sym_int(g, 0), trips, 1), outer,
                        read->names);
}

// `node` for all trips, if it is a sum over one axis of the next state.
static Node *match_read(Scan *whole, Node *node) {
  Scan s = *whole;
  Summation read;
  if (ir_rank(node) == MAX_RANK || !summation_of(&s.naming, factor_named(&s.naming, node), &read) ||
      !reads(&s, &s.naming, &read, s.next.node))
    return NULL;
  char reader = '.';
  for (const char *name = read.names; *name; name++) {
    if (has(s.next.names, *name)) continue;
    if (reader != '.') return NULL;
    reader = *name;
  }
  Node *y = as_gated_delta(&s, &read, reader);
  if (!y && reader == '.' && !s.target.node) y = as_selective_scan(&s, &read);
  if (!y) return NULL;
  whole->last_state = s.last_state;
  Shape shape = SHAPE(ir_dim(s.g, y, 0));
  shape_extend(s.g, &shape, &node->shape, 0, ir_rank(node));
  return ir_cast(s.g, ir_reshape(s.g, y, shape), node->dtype);
}

// ---- The loop

static Node *unless_too_large(const Scan *s, const Node *node) {
  Node *value = in_all_trips(s->g, s->loop, node, s->values), *sources[3];
  if (!value || !node->count || node->op == OP_GATHER || op_info[node->op].class == CLASS_VIEW)
    return value;
  for (int i = 0; i < node->count; i++) sources[i] = AT(s->values, node->in[i]);
  return outgrows(value, sources, node->count, shape_count_now(&s->next.node->shape)) ? NULL
                                                                                      : value;
}

static bool match_body(Scan *s, NodeList order) {
  const Region *body = node_region(s->loop);
  Node *state = body->args.items[1], *next = without_precision_casts(body->results.items[0]);
  NodeSet is_special = NEW_BY_NODE(s->g, bool);
  AT(is_special, state) = true;
  FOR_EACH (node, order)
    for (int i = 0; i < (*node)->count; i++)
      AT(is_special, *node) |= AT(is_special, (*node)->in[i]);
  for (int side = 0; side < 2; side++) {
    *s = (Scan){s->g, {s->g, is_special}, s->loop, s->values};
    s->next = factor_named(&s->naming, next);
    if (match_update(s, state, side)) return true;
  }
  return false;
}

static Node *fuse_scan(Rewriter *r, Node *pick) {
  Graph *g = r->g;
  const Node *loop = pick->in[0];
  if (loop->op != OP_LOOP || loop->attrs.loop.carried != 1) return NULL;
  const Region *body = node_region(loop);
  const Node *next = without_precision_casts(body->results.items[0]);
  if (body->results.count == 1 || next->op != OP_ADD || dtype_accumulator(next->dtype) != F32 ||
      ir_rank(next) > MOST_STATE_AXES)
    return NULL;
  NodeList order = region_order(g, body);
  Scan s = {g, .loop = loop, .values = NEW_BY_NODE(g, Node *)};
  if (!match_body(&s, order)) return NULL;
  FOR_EACH (node, order)
    if (!AT(s.naming.is_special, *node)) AT(s.values, *node) = unless_too_large(&s, *node);
  FOR_EACH (node, order) {
    if (!AT(s.naming.is_special, *node)) continue;
    Node *value = unless_too_large(&s, *node);
    AT(s.values, *node) = value ? value : match_read(&s, *node);
  }
  for (int i = 1; i < body->results.count; i++)
    if (!AT(s.values, body->results.items[i])) return NULL;
  if (!s.last_state) return NULL;
  int64_t result = pick->attrs.pick.result;
  return result ? ir_broadcast(g, AT(s.values, body->results.items[result]), pick->shape)
                : ir_cast(g, s.last_state, pick->dtype);
}

void fuse_scans(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_PICK, fuse_scan}, {0}};
  rewrite(g, region, rules, NULL);
}
