// From a traced segment to one that the back end can run.
#include "runtime/plan.h"

#include <errno.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/counters.h"
#include "passes/passes.h"

// A constant that was computed from weights. It lasts while some plan uses it.
typedef struct Derived {
  Constant data;
  int references;
} Derived;

typedef struct {
  Plan *plan;
  PlanContext *context;
  const Slot *slots;
  const Device *device;
} Compilation;

static void upload_tables(Plan *plan, Backend *backend, const Region *region) {
  NodeList order = region_order(&plan->graph, region);
  FOR_EACH (node, order) {
    if (node_region(*node)) upload_tables(plan, backend, node_region(*node));
    Constant *table = (*node)->op == OP_CONST ? (*node)->attrs.constant.data : NULL;
    if (!table || table->device) continue;
    VEC_PUSH(&plan->arena, plan->tables, table);
    arena_check(&plan->arena,
                backend->methods->weight_create(backend, table->bytes, &table->device));
    arena_check(&plan->arena,
                backend->methods->weight_write(backend, table->device, table->host, table->bytes));
  }
}

static void prepare(Plan *plan, Backend *backend, Region *region) {
  pass_decompose(&plan->graph, region, backend->methods->keeps, backend);
  upload_tables(plan, backend, region);
}

static void release_executable(const Backend *backend, Executable *executable) {
  if (executable && backend->methods->release_executable)
    backend->methods->release_executable(executable);
}

static int compare_derived(const void *left, const void *right) {
  uint64_t a = ((const Derived *)left)->data.key, b = ((const Derived *)right)->data.key;
  return (a > b) - (a < b);
}

static Derived *share_derived(const Compilation *c, uint64_t key, size_t bytes) {
  Plan *plan = c->plan;
  VEC_PUSH(&plan->arena, plan->derived, NULL);
  Derived wanted = {.data = {.key = key, .bytes = bytes}};
  Derived **known = (Derived **)tfind(&wanted, &c->context->derived, compare_derived);
  Derived *derived = known ? *known : malloc(sizeof *derived);
  if (!derived) arena_raise(&plan->arena, out_of_memory());
  if (!known) *derived = wanted;
  if (!known && !tsearch(derived, &c->context->derived, compare_derived)) {
    free(derived);
    arena_raise(&plan->arena, out_of_memory());
  }
  derived->references++;
  return plan->derived.items[plan->derived.count - 1] = derived;
}

static void release_derived(PlanContext *context, Derived *derived) {
  if (!derived || --derived->references) return;
  tdelete(derived, &context->derived, compare_derived);
  if (derived->data.device)
    context->backend->methods->weight_destroy(context->backend, derived->data.device,
                                              derived->data.bytes);
  free(derived);
}

static Status run_once(const Compilation *c, const Executable *executable, const Memory *results) {
  Bindings bindings = {0};
  const Symbols *symbols = &c->plan->graph.symbols;
  Status status = bindings_reset(&bindings, symbols);
  // A size that a guard made constant after its node was built still names its variables.
  for (int i = 0; !status && i < symbols->traced.count; i++)
    bindings.variables[i] = symbols->traced.items[i];
  if (!status)
    status =
        c->device->methods->run(c->device->frame, executable, &(Call){&bindings, NULL, results});
  if (!status) status = c->device->methods->finish(c->device->frame);
  bindings_deinit(&bindings);
  return status;
}

static void compute_constants(void *context, NodeList values, const uint64_t *keys,
                              Constant **out_constants) {
  const Compilation *c = context;
  Arena *arena = &c->plan->arena;
  Backend *backend = c->context->backend;
  Region region = {0};
  VEC(Memory) results = {0};
  for (int i = 0; i < values.count; i++) {
    Node *value = values.items[i];
    Derived *derived =
        share_derived(c, keys[i], dtype_bytes(value->dtype, shape_count_now(&value->shape)));
    Constant *data = out_constants[i] = &derived->data;
    if (data->device) continue;
    arena_check(arena, backend->methods->weight_create(backend, data->bytes, &data->device));
    VEC_PUSH(arena, region.results, value);
    VEC_PUSH(arena, results, {data->device, data->bytes, true});
  }
  if (!results.count) return;
  prepare(c->plan, backend, &region);
  Executable *executable = backend->methods->compile(backend, &c->plan->graph, &region);
  Status status = run_once(c, executable, results.items);
  release_executable(backend, executable);
  arena_check(arena, status);
}

// The region takes only the tensors that the device reads.
static void set_arguments(Plan *plan, bool used_only) {
  Graph *g = &plan->graph;
  plan->region.args.count = plan->arg_tensors.count = 0;
  NodeSet used = NEW_BY_NODE(g, bool);
  NodeList order = region_order(g, &plan->region);
  FOR_EACH (node, order) AT(used, *node) = true;
  for (int i = 0; i < plan->tensors.count + plan->supplied.count; i++) {
    Node *arg = i < plan->tensors.count ? plan->tensors.items[i].arg
                                        : plan->supplied.items[i - plan->tensors.count];
    if (!arg || (used_only && !AT(used, arg))) continue;
    VEC_PUSH(g->arena, plan->region.args, arg);
    VEC_PUSH(g->arena, plan->arg_tensors, i);
  }
}

static void write_dump(Plan *plan, const char *path, const Text *text) {
  FILE *file = fopen(path, "ae");
  bool written = file && fputs(text->chars, file) >= 0;
  if (!file || fclose(file) || !written)
    arena_raise(&plan->arena,
                fail(STATUS_INVALID, "option dump_ir: cannot write %s: %s", path, strerror(errno)));
}

static void compile(void *context) {
  Compilation *c = context;
  Plan *plan = c->plan;
  Graph *g = &plan->graph;
  Backend *backend = c->context->backend;
  int64_t start = span_begin(backend->timeline);
  plan_trace(plan, c->context, c->slots);
  span_end(backend->timeline, "mlx.translate", start);
  if (!plan->region.results.count) return;
  start = span_begin(backend->timeline);
  set_arguments(plan, false);
  region_verify(g, &plan->region);
  // A spelled-out norm needs float32 statistics to be right in half precision, fused or not.
  if (backend->options.enable_compile) {
    pass_fuse(g, &plan->region, backend->methods->keeps, backend);
  } else {
    fuse_norms(g, &plan->region);
  }
  const char *dump_path = backend->options.dump_ir;
  Text dump = {.arena = g->arena};
  if (*dump_path) {
    text_add(&dump, "segment at %d, after fusion\n", plan->start.instruction);
    region_print(g, &plan->region, &dump);
  }
  if (backend->methods->arrange) backend->methods->arrange(backend, g, &plan->region);
  pass_hoist(g, &plan->region, compute_constants, c);
  prepare(plan, backend, &plan->region);
  set_arguments(plan, true);
  plan->overwritten = overwritten_args(g, &plan->region);
  plan->executable = backend->methods->compile(backend, g, &plan->region);
  counters.lowerings++;
  span_end(backend->timeline, "mlx.compile", start);
  if (backend->methods->explain) backend->methods->explain(plan->executable);
  if (!*dump_path) return;
  text_add(&dump, "for the back end\n");
  region_print(g, &plan->region, &dump);
  if (backend->methods->describe) backend->methods->describe(plan->executable, &dump);
  write_dump(plan, dump_path, &dump);
}

Status plan_create(PlanContext *context, Point start, const Slot *slots, const Device *device,
                   Plan **out_plan) {
  Plan *plan = calloc(1, sizeof *plan);
  if (!plan) return out_of_memory();
  plan->graph.arena = &plan->arena;
  plan->start = start;
  Status status = arena_try(&plan->arena, compile, &(Compilation){plan, context, slots, device});
  if (status) plan_destroy(context, plan);
  *out_plan = status ? NULL : plan;
  return status;
}

void plan_destroy(PlanContext *context, Plan *plan) {
  Backend *backend = context->backend;
  release_executable(backend, plan->executable);
  FOR_EACH (table, plan->tables)
    if ((*table)->device)
      backend->methods->weight_destroy(backend, (*table)->device, (*table)->bytes);
  FOR_EACH (derived, plan->derived) release_derived(context, *derived);
  arena_deinit(&plan->arena);
  free(plan);
}

static bool bind(const Sym *sym, int64_t value, bool sets, Bindings *bindings) {
  const Atom *atom = sym_as_atom(sym);
  if (!atom) return sym->value == value;
  int64_t *variable = &bindings->variables[atom->variable];
  if (sets) *variable = value;
  return *variable == value;
}

static bool bind_tensor(const PlanTensor *expected, const Tensor *tensor, Bindings *bindings) {
  if (tensor->dtype != expected->dtype || tensor->rank != expected->shape.rank) return false;
  if (expected->on_host && tensor->memory.on_device) return false;
  int64_t count = 1;
  for (int i = 0; i < tensor->rank; i++) {
    int64_t size = tensor->dims[i];
    bool sets = expected->binds & axis_bit(i);
    if ((sets && (size < 1 || size > MAX_DIMENSION)) ||
        !bind(expected->shape.dim[i], size, sets, bindings))
      return false;
    count *= size;
  }
  if (!expected->elements) return true;
  if (tensor->memory.on_device || count != shape_count_now(&expected->shape)) return false;
  for (int64_t i = 0; i < count; i++)
    if (!bind(expected->elements[i], scalar_load(tensor->memory.data, tensor->dtype, i), true,
              bindings))
      return false;
  return true;
}

bool plan_bind(const Plan *plan, const Slot *slots, Bindings *bindings) {
  FOR_EACH (input, plan->inputs) {
    const Slot *slot = &slots[input->slot];
    if (slot->kind != input->kind ||
        (input->held && !bind(input->held->length, slot->count, true, bindings)))
      return false;
  }
  FOR_EACH (tensor, plan->tensors) {
    const Slot *slot = &slots[tensor->slot];
    int64_t item = sym_eval(tensor->item, bindings);
    if (item < 0 || item >= slot->count || !bind_tensor(tensor, slot->items[item], bindings))
      return false;
  }
  FOR_EACH (group, plan->cache_groups)
    if (group->total)
      bindings->variables[sym_as_atom(group->window_rows)->variable] =
          cache_window_rows(sym_eval(group->total, bindings), sym_eval(group->capacity, bindings));
  return true;
}
