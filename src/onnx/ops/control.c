// The claims of the operators with bodies. runtime/trace_control.c follows the bodies.
#include "onnx/registry.h"

static const OnnxGraph *body(Lowering *l, const char *name) {
  const OnnxAttr *attr = attr_find(l, name, ATTR_GRAPH);
  if (!attr) decline(l, "attribute %s is missing", name);
  return attr->graph;
}

static void claim_if(Lowering *l) {
  if (body(l, "then_branch")->outputs.count != output_count(l) ||
      body(l, "else_branch")->outputs.count != output_count(l))
    decline(l, "a branch has another number of outputs");
  claim(l);
}

static void claim_loop(Lowering *l) {
  const OnnxGraph *graph = body(l, "body");
  if (graph->inputs.count != max64(input_count(l), 2) ||
      graph->outputs.count != output_count(l) + 1 || graph->outputs.count + 1 < graph->inputs.count)
    decline(l, "the body has another number of inputs or outputs");
  claim(l);
}

const OnnxOp control_ops[] = {
    {"", "If", 1, OPSET_REVIEWED, 1, claim_if,
     .flags = IS_BRANCH | TAKES_STORAGE | TAKES_SEQUENCES},
    {"", "Loop", 1, OPSET_REVIEWED, ANY_COUNT, claim_loop,
     .flags = IS_LOOP | TAKES_STORAGE | TAKES_SEQUENCES},
    {0},
};
