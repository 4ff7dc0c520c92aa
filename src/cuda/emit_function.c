// The functions that the code generator defines for a kernel's template. Each loops over the lanes
// of one group. Where several run in turn on one element, values pass between them in a struct, of
// which the compiler keeps in registers what is read.
#include "cuda/emitter.h"

// The coordinates of a function.
typedef struct {
  const char *parameters, *arguments;
  Sym *group, *index;
} Domain;

static Body *new_body(Emitter *e) {
  e->body = NEW(e->g->arena, Body, 2);
  e->body->head = e->body + 1;
  e->body->text.arena = e->body->head->text.arena = e->g->arena;
  return e->body;
}

static Domain begin(Emitter *e, Kernel *k, const Shape *extents, int lanes) {
  Graph *g = k->g;
  *e = (Emitter){k, g, .kept = {.arena = g->arena}, .lanes = lanes};
  new_body(e);
  Text parameters = {.arena = g->arena}, arguments = {.arena = g->arena};
  Sym *count = sym_int(g, lanes), *group = sym_int(g, 0);
  for (int i = 0; i < extents->rank; i++) {
    Sym *extent = i == extents->rank - 1 ? sym_div(g, extents->dim[i], count) : extents->dim[i];
    group = sym_add(g, sym_mul(g, group, extent), sym_index(g, FORMAT(e, "i%d", i), extent));
    text_add(&parameters, ", Index i%d", i);
    text_add(&arguments, ", i%d", i);
  }
  e->lane = sym_index(g, "lane", count);
  return (Domain){FORMAT(e, "const Args &a%s", text_chars(&parameters)),
                  FORMAT(e, "a%s", text_chars(&arguments)), group,
                  sym_add(g, sym_mul(g, group, count), e->lane)};
}

static void print_loop(Emitter *e, const Body *body) {
  Text *source = &e->k->source;
  bool has_checks = body->has_checks || body->head->has_checks;
  if (has_checks) text_add(source, "  Failure failure = {};\n");
  text_add(source, "%s#pragma unroll\n  for (Index lane = 0; lane < %d; lane++) {\n%s  }\n",
           text_chars(&body->head->text), e->lanes, text_chars(&body->text));
  if (has_checks) text_add(source, "  if (failure.what) report(a.status, failure);\n");
}

static void print_function(Emitter *e, const char *head, const Body *body) {
  text_add(&e->k->source, "__forceinline__ void %s {\n", head);
  print_loop(e, body);
  text_add(&e->k->source, "}\n");
}

static void emit_output(Emitter *e, Node *node, Sym *index) {
  const char *value = emit(e, node, index);
  text_add(&e->body->text, "    out[lane] = %s;\n", value);
}

void kernel_reader(Kernel *k, const char *name, Node *node, Shape extents, int lanes) {
  Emitter e;
  Domain d = begin(&e, k, &extents, lanes);
  emit_output(&e, node, d.index);
  print_function(
      &e, FORMAT(&e, "%s(%s, %s (&out)[%d])", name, d.parameters, wide_type(node->dtype), lanes),
      e.body);
}

void kernel_between(Kernel *k, const char *name, const Node *from, Node *to, Shape extents,
                    int lanes) {
  Emitter e;
  Domain d = begin(&e, k, &extents, lanes);
  e.given = from;
  emit_output(&e, to, d.index);
  print_function(&e,
                 FORMAT(&e, "%s(%s, const %s (&in)[%d], %s (&out)[%d])", name, d.parameters,
                        wide_type(from->dtype), lanes, wide_type(to->dtype), lanes),
                 e.body);
}

// ---- Writers

// Whether the root is a transpose, and the kernel's coordinates are those of its operand.
static bool permutes(Kernel *k) {
  return k->anchor && k->computes_root && fusion_of(k->s, k->root)->permuted == k->anchor;
}

// Where a group of lanes goes. It declares what it needs in a new body.
static const char *stored_group(Emitter *e, Sym *group) {
  const Node *root = e->k->root;
  new_body(e);
  if (!permutes(e->k)) return index_text(e, group);
  Node inverse = {OP_TRANSPOSE, root->dtype, root->in[0]->shape}, result = *root;
  int last = ir_rank(root) - 1;
  for (int i = 0; i <= last; i++) inverse.attrs.transpose.perm[root->attrs.transpose.perm[i]] = i;
  inverse.shape.dim[last] = sym_div(e->g, inverse.shape.dim[last], sym_int(e->g, e->lanes));
  result.shape.dim[last] = sym_div(e->g, result.shape.dim[last], sym_int(e->g, e->lanes));
  return index_text(e, operand_index(e, &inverse, &result, group));
}

static void emit_root(Emitter *e, Sym *index) {
  e->given = e->k->anchor;
  const char *value = emit(e, permutes(e->k) ? e->k->root->in[0] : e->k->root, index);
  text_add(&e->body->text, "    result.lanes[lane] = convert<%s>(%s);\n",
           cuda_type(e->k->root->dtype), value);
}

static void print_store(Emitter *e, const char *name, const Domain *d) {
  Kernel *k = e->k;
  const char *type = cuda_type(k->root->dtype), *group = stored_group(e, d->group);
  text_add(&k->source,
           "__forceinline__ void %s_store(%s, const Lanes<%s, %d> &result) {\n"
           "%s  store((%s *)%s, %s, result);\n",
           name, d->parameters, type, e->lanes, text_chars(&e->body->text), type,
           kernel_word(k, buffer_address(k->s, k->output)), group);
  const Node *reach = k->computes_root ? fusion_of(k->s, k->root)->reach : NULL;
  if (reach)
    text_add(&k->source, "  note_reach(%s, result, %s);\n", kernel_reach(k, reach),
             index_text(e, ir_size(e->g, k->root)));
  text_add(&k->source, "}\n");
  k->has_writer = true;
}

// After the coordinates, the functions take `parameters`, whose names are `arguments`.
static void print_writer(Emitter *e, const char *name, const Domain *d, const char *parameters,
                         const char *arguments) {
  Text *source = &e->k->source;
  text_add(source, "__forceinline__ auto %s_value(%s%s) {\n  Lanes<%s, %d> result;\n", name,
           d->parameters, parameters, cuda_type(e->k->root->dtype), e->lanes);
  print_loop(e, e->body);
  text_add(source, "  return result;\n}\n");
  print_store(e, name, d);
  text_add(source, "__forceinline__ void %s(%s%s) {\n  %s_store(%s, %s_value(%s%s));\n}\n", name,
           d->parameters, parameters, name, d->arguments, name, d->arguments, arguments);
}

static const char *anchor_parameter(Emitter *e) {
  return FORMAT(e, ", const %s (&in)[%d]", wide_type(e->k->anchor->dtype), e->lanes);
}

void kernel_writer(Kernel *k, const char *name, Shape extents, int lanes) {
  Emitter e;
  Domain d = begin(&e, k, &extents, lanes);
  emit_root(&e, d.index);
  print_writer(&e, name, &d, k->anchor ? anchor_parameter(&e) : "", k->anchor ? ", in" : "");
}

// ---- Loading early

typedef struct {
  Node *node;
  Sym *index;
} Element;

typedef struct {
  Emitter *e;
  Map seen;
  VEC(Element) loads, scalars;
} Survey;

static void find_early(Survey *survey, Node *node, Sym *index) {
  Emitter *e = survey->e;
  Arena *arena = e->g->arena;
  int key[] = {node->id, sym_resolve(index)->id};
  void **seen = map_slot(arena, &survey->seen, key, sizeof key);
  if (*seen || node->op == OP_HOST) return;
  *seen = node;
  FOR_EACH (body, e->earlier)
    if (is_known(*body, node, index)) return;
  bool is_free = !waits(e, node);
  if (is_free && sym_is(ir_size(e->g, node), 1)) {
    VEC_PUSH(arena, survey->scalars, {node, index});
  } else if (is_computed(e->k, node) && (op_info[node->op].class == CLASS_MAP ||
                                         node->op == OP_RESHAPE || node->op == OP_BROADCAST)) {
    for (int i = 0; i < node->count; i++)
      find_early(survey, node->in[i], operand_index(e, node, node->in[i], index));
  } else if (is_free) {
    VEC_PUSH(arena, survey->loads, {node, index});
  }
}

// A function with what the root reads and no earlier function has: first its loads, which then are
// in flight together, and then its arithmetic on single numbers. It needs no other function.
static Body *emit_early(Emitter *e, Sym *index) {
  Survey survey = {e};
  Body *early = e->body;
  find_early(&survey, e->k->root, index);
  int count = e->earlier.count;
  e->earlier.count = 0;
  FOR_EACH (each, survey.loads) emit(e, each->node, each->index);
  FOR_EACH (each, survey.scalars) emit(e, each->node, each->index);
  e->earlier.count = count;
  VEC_PUSH(e->g->arena, e->earlier, early);
  new_body(e);
  return early;
}

static void print_kept(Emitter *e) {
  text_add(&e->k->source, "struct Kept {\n%s};\n", text_chars(&e->kept));
}

void kernel_early_writer(Kernel *k, const char *name, Shape extents, int lanes) {
  Emitter e;
  Domain d = begin(&e, k, &extents, lanes);
  Body *early = emit_early(&e, d.index);
  emit_root(&e, d.index);
  print_kept(&e);
  print_function(&e, FORMAT(&e, "%s_early(%s, Kept &kept)", name, d.parameters), early);
  print_writer(&e, name, &d, FORMAT(&e, ", const Kept &kept%s", anchor_parameter(&e)),
               ", kept, in");
}

// ---- Groups of reductions

static void define_totals_writer(Kernel *k, int lanes) {
  Emitter e;
  Domain d = begin(&e, k, &SHAPE(ir_size(k->g, k->root)), lanes);
  emit_root(&e, d.index);
  print_writer(&e, "write", &d, ", const Totals &totals", ", totals");
}

void kernel_stages(Kernel *k, Shape extents, int lanes) {
  const Group *group = k->group;
  Emitter e;
  Domain d = begin(&e, k, &extents, lanes);
  FOR_EACH (reduction, group->reductions) {
    emit_output(&e, (*reduction)->in[0], d.index);
    VEC_PUSH(k->g->arena, e.earlier, e.body);
    new_body(&e);
  }
  Body *early = group->writes_elements ? emit_early(&e, d.index) : NULL;
  if (early) emit_root(&e, d.index);

  print_kept(&e);
  text_add(&k->source, "using Totals = float[STAGES][OWN];\ntemplate <int>\nstruct Stage {};\n");
  for (int i = 0; i < group->reductions.count; i++)
    print_function(
        &e,
        FORMAT(&e, "terms(Stage<%d>, %s, const Totals &totals, Kept &kept, float (&out)[%d])", i,
               d.parameters, lanes),
        e.earlier.items[i]);
  if (!early) {
    define_totals_writer(k, sym_is(group->run.inner, 1) ? 1 : lanes);
    return;
  }
  print_function(&e, FORMAT(&e, "write_early(%s, Kept &kept)", d.parameters), early);
  print_writer(&e, "write", &d, ", const Totals &totals, const Kept &kept", ", totals, kept");
}
