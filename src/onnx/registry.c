#include "onnx/registry.h"

#include <assert.h>
#include <string.h>

const OnnxOp *const onnx_families[] = {
#define FAMILY(name) name##_ops,
#include "onnx/families.def"
#undef FAMILY
    NULL};

static const OnnxOp *find_row(const OnnxNode *node, bool any_version) {
  for (const OnnxOp *const *family = onnx_families; *family; family++)
    for (const OnnxOp *op = *family; op->name; op++)
      if (!strcmp(op->name, node->op) && !strcmp(op->domain, node->domain) &&
          (any_version || (op->first <= node->version && node->version <= op->last)))
        return op;
  return NULL;
}

const OnnxOp *onnx_find_op(const OnnxNode *node) { return find_row(node, false); }

bool store_outputs_first(const OnnxNode *node, int rank, int64_t *out_perm) {
  out_perm[0] = !onnx_int(node, "transB", 0);
  out_perm[1] = !out_perm[0];
  return rank == 2;
}

static void check_values(Lowering *l, const OnnxValues *values, const char *role, int flags) {
  FOR_EACH (each, *values) {
    const OnnxValue *value = *each;
    if (!value) continue;
    int place = (int)(each - values->items);  // not its name, so that like reasons read alike
    DType dtype = value->type.dtype;
    if (!dtype_carrier(dtype) || (dtype_is_storage(dtype) && !(flags & TAKES_STORAGE)))
      decline(l, "%s %d holds %s", role, place, dtype_name(dtype));
    if ((value->type.is_sequence || value->type.is_optional) && !(flags & TAKES_SEQUENCES))
      decline(l, "%s %d is not a tensor", role, place);
    if (value->type.rank > MAX_MODEL_RANK)
      decline(l, "%s %d has more than %d axes", role, place, MAX_MODEL_RANK);
  }
}

static void check_body(Lowering *l, const OnnxGraph *body) {
  check_values(l, &body->inputs, "the body's input", TAKES_STORAGE | TAKES_SEQUENCES);
  check_values(l, &body->outputs, "the body's output", TAKES_STORAGE | TAKES_SEQUENCES);
  FOR_EACH (node, body->nodes) {
    const char *reason = onnx_decline_reason(l->g->arena, node);
    if (reason) decline(l, "%s in its body: %s", node->label, reason);
  }
}

static void try_claim(void *context) {
  Lowering *l = context;
  const OnnxNode *node = l->node;
  const OnnxOp *op = onnx_find_op(node);
  if (!op && find_row(node, true))
    decline(l, "version %d of the operator is not implemented", node->version);
  if (!op) decline(l, "the operator is not implemented");
  for (int i = op->most_inputs; i < node->inputs.count; i++)
    if (has_input(l, i)) decline(l, "input %d is unknown", i);
  check_values(l, &node->inputs, "input", op->flags);
  check_values(l, &node->outputs, "output", op->flags);
  FOR_EACH (attr, node->attrs)
    if (attr->graph) check_body(l, attr->graph);
  l->variant = op->variant;
  op->lower(l);
}

const char *onnx_decline_reason(Arena *arena, const OnnxNode *node) {
  Graph graph = {.arena = arena};
  Lowering lowering = {.g = &graph, .node = node, .version = node->version, .claiming = true};
  Status status = arena_try(arena, try_claim, &lowering);
  assert((status || lowering.claimed) && "an operator's function claims or declines");
  if (!status) return NULL;
  const char *reason = arena_format(arena, "%s", status->message);
  status_free(status);
  return reason;
}
