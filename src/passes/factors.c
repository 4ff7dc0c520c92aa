#include "passes/factors.h"

#include <string.h>

enum { MOST_DEPTH = 32, FEWEST_SPARE_NAMES = MAX_RANK };

Sym *name_size(const Naming *n, char name) {
  return name == '.' ? sym_int(n->g, 1) : n->sizes[name - 'a'];
}

static char new_name(Naming *n, Sym *size) {
  n->sizes[n->count] = size;
  return (char)('a' + n->count++);
}

static const char *name_of(Naming *n, Sym *size) {
  return sym_is(size, 1) ? "" : arena_format(n->g->arena, "%c", new_name(n, size));
}

static const char *joined(const Naming *n, const char *const *axes, int count) {
  Text text = {n->g->arena};
  for (int i = 0; i < count; i++) text_add(&text, "%s", axes[i]);
  return text_chars(&text);
}

Factor factor_named(Naming *n, Node *node) {
  const char *axes[MAX_RANK];
  for (int i = 0; i < ir_rank(node); i++) axes[i] = name_of(n, node->shape.dim[i]);
  return (Factor){node, joined(n, axes, ir_rank(node))};
}

static const char *in_parts(const Naming *n, const char *names) {
  Text text = {n->g->arena};
  for (; *names; names++) {
    const char *parts = n->parts[*names - 'a'];
    text_add(&text, "%s", parts ? in_parts(n, parts) : (char[]){*names, 0});
  }
  return text_chars(&text);
}

static bool is_special(const Naming *n, const Node *node) { return AT(n->is_special, node); }

// The names of each axis. A name that reaches over several axes of a special node is split.
static bool by_axis(Naming *n, Factor x, const char **out_axes) {
  Graph *g = n->g;
  const char *rest = in_parts(n, x.names);
  for (int i = 0; i < ir_rank(x.node); i++) {
    const char *first = rest;
    for (Sym *left = x.node->shape.dim[i]; !sym_is(left, 1); rest++) {
      if (!*rest) return false;
      Sym *after = sym_exact_div(g, left, name_size(n, *rest));
      if (after) {
        left = after;
        continue;
      }
      Sym *inner = sym_exact_div(g, name_size(n, *rest), left);
      if (!inner || !is_special(n, x.node) || n->count + FEWEST_SPARE_NAMES > MOST_NAMES)
        return false;
      n->parts[*rest - 'a'] = joined(n, (const char *[]){name_of(n, left), name_of(n, inner)}, 2);
      return by_axis(n, x, out_axes);
    }
    out_axes[i] = arena_format(g->arena, "%.*s", (int)(rest - first), first);
  }
  return !*rest;
}

// An operand that broadcasts to `rank` axes with these names.
static Factor broadcast_from(const Naming *n, Node *node, const char *const *axes, int rank) {
  const char *own[MAX_RANK];
  for (int i = 0; i < ir_rank(node); i++)
    own[i] = sym_is(node->shape.dim[i], 1) ? "" : axes[rank - ir_rank(node) + i];
  return (Factor){node, joined(n, own, ir_rank(node))};
}

Factor factor_operand(Naming *n, Factor x, int operand) {
  const char *axes[MAX_RANK];
  if (!by_axis(n, x, axes)) return (Factor){0};
  return broadcast_from(n, x.node->in[operand], axes, ir_rank(x.node));
}

static bool has_float_sums(const Node *node) { return dtype_accumulator(node->dtype) == F32; }

Node *without_precision_casts(Node *node) {
  while (node->op == OP_CAST && has_float_sums(node) && has_float_sums(node->in[0]))
    node = node->in[0];
  return node;
}

// The name of the axis that `sum` adds up, or NULL if that sum is to stay whole.
static const char *summed_name(Naming *n, Summation *s, const Node *sum, Sym *size) {
  if (sym_is(size, 1)) return "";
  if (s->summed || !is_special(n, sum)) return NULL;
  const char *name = name_of(n, size);
  s->summed = *name;
  return name;
}

// Those whose product `node` is, given its axes. There are none if it is a factor itself.
static int find_operands(Naming *n, Summation *s, Node *node, const char **axes, Factor *out) {
  int rank = ir_rank(node);
  const char *inner[MAX_RANK], *summed;
  switch (node->op) {
    case OP_MUL:
    case OP_BROADCAST:
      for (int i = 0; i < node->count; i++) out[i] = broadcast_from(n, node->in[i], axes, rank);
      return node->count;
    case OP_TRANSPOSE:
      for (int i = 0; i < rank; i++) inner[node->attrs.transpose.perm[i]] = axes[i];
      *out = (Factor){node->in[0], joined(n, inner, rank)};
      return 1;
    case OP_REDUCE: {
      int axis = __builtin_ctzll(node->attrs.reduce.axes);
      if (node->attrs.reduce.combine != OP_ADD || node->attrs.reduce.axes != axis_bit(axis) ||
          !(axes[axis] = summed_name(n, s, node, node->in[0]->shape.dim[axis])))
        return 0;
      *out = (Factor){node->in[0], joined(n, axes, rank)};
      return 1;
    }
    case OP_MATMUL:
      if (!(summed = summed_name(n, s, node, node->in[0]->shape.dim[rank - 1]))) return 0;
      for (int i = 0; i < 2; i++) {
        memcpy((void *)inner, (const void *)axes, rank * sizeof *axes);
        inner[rank - 1 - i] = summed;
        out[i] = broadcast_from(n, node->in[i], inner, rank);
      }
      return 2;
    default: return 0;
  }
}

static bool collect(Naming *n, Summation *s, Factor x, int depth) {
  if (depth > MOST_DEPTH) return false;
  x.node = without_precision_casts(x.node);
  const char *axes[MAX_RANK];
  Factor operands[2] = {{x.node->op == OP_RESHAPE ? x.node->in[0] : NULL, x.names}};
  int count = operands->node ? 1 : 0;
  if (!count && by_axis(n, x, axes)) count = find_operands(n, s, x.node, axes, operands);
  for (int i = 0; i < count; i++)
    if (!collect(n, s, operands[i], depth + 1)) return false;
  if (count) return true;
  if (is_special(n, x.node) ? s->special.node != NULL : s->others.count == MOST_FACTORS)
    return false;
  *(is_special(n, x.node) ? &s->special : &s->others.items[s->others.count++]) = x;
  return true;
}

static const char *renamed(const Naming *n, const char *names, const char *from, const char *to) {
  char *copy = arena_format(n->g->arena, "%s", in_parts(n, names));
  for (char *name = copy; *name; name++)
    if (strchr(from, *name)) *name = to[strchr(from, *name) - from];
  return copy;
}

void summation_rename(Naming *n, Summation *s, const char *from, const char *to) {
  s->names = renamed(n, s->names, from, to);
  if (s->summed) s->summed = *renamed(n, (char[]){s->summed, 0}, from, to);
  if (s->special.node) s->special.names = renamed(n, s->special.names, from, to);
  for (int i = 0; i < s->others.count; i++)
    s->others.items[i].names = renamed(n, s->others.items[i].names, from, to);
}

bool summation_of(Naming *n, Factor x, Summation *out) {
  *out = (Summation){x.names};
  if (!x.node || n->count == MOST_NAMES || !collect(n, out, x, 0)) return false;
  if (out->summed && n->parts[out->summed - 'a']) return false;
  summation_rename(n, out, "", "");
  return true;
}

Node *in_named_order(const Naming *n, Node *x, const char *names, const char *order) {
  Graph *g = n->g;
  Shape own = SHAPE(ir_dim(g, x, 0)), wanted = own;
  int64_t perm[MAX_RANK] = {0}, places[MOST_NAMES] = {0}, rank = 1;
  for (; *names; names++) {
    if (*names == '.') continue;
    places[*names - 'a'] = own.rank;
    shape_push(g, &own, name_size(n, *names));
  }
  for (; *order; order++) {
    int64_t place = *order == '.' ? 0 : places[*order - 'a'];
    if (place) perm[rank++] = place;
    shape_push(g, &wanted, place ? own.dim[place] : sym_int(g, 1));
  }
  return ir_reshape(g, ir_transpose(g, ir_reshape(g, x, own), perm), wanted);
}
