// The claims of the operators with bodies. runtime/trace_control.c follows the bodies.
#include "onnx/loops.h"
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

int loop_carried_count(const OnnxNode *node, LoopFormId form) {
  if (form == FORM_SEQUENCE_MAP) return node->outputs.count;
  int inputs = onnx_attr(node, "body")->graph->inputs.count;
  return inputs - (form == FORM_LOOP ? 2 : (int)onnx_attr(node, "num_scan_inputs")->ints[0]);
}

static void require_body(Lowering *l, int64_t inputs, int outputs) {
  const OnnxGraph *graph = body(l, "body");
  if (graph->inputs.count != inputs || graph->outputs.count != outputs ||
      loop_carried_count(l->node, (LoopFormId)l->variant) > output_count(l))
    decline(l, "the body has another number of inputs or outputs");
}

static void claim_loop(Lowering *l) {
  require_body(l, max64(input_count(l), 2), output_count(l) + 1);
  claim(l);
}

static void require_list(Lowering *l, const char *name, int64_t count, bool of_directions) {
  Ints list = attr_ints(l, name);
  if (list.count && list.count != count) decline(l, "attribute %s has the wrong length", name);
  for (int i = 0; of_directions && i < list.count; i++)
    if (list.items[i] != 0 && list.items[i] != 1)
      decline(l, "attribute %s holds more than 0 and 1", name);
}

static void claim_scan(Lowering *l) {
  int64_t scanned = attr_int(l, "num_scan_inputs", 0);
  int operands = input_count(l) - (l->variant == FORM_BATCHED_SCAN);
  if (scanned < 1 || scanned > operands) decline(l, "num_scan_inputs is out of range");
  require_body(l, operands, output_count(l));
  if (l->variant == FORM_BATCHED_SCAN) {
    require_list(l, "directions", scanned, true);
  } else {
    int64_t stacked = output_count(l) - (operands - scanned);
    require_list(l, "scan_input_axes", scanned, false);
    require_list(l, "scan_input_directions", scanned, true);
    require_list(l, "scan_output_axes", stacked, false);
    require_list(l, "scan_output_directions", stacked, true);
  }
  claim(l);
}

static void claim_sequence_map(Lowering *l) {
  require_body(l, input_count(l), output_count(l));
  claim(l);
}

enum { ANY_VALUE = TAKES_STORAGE | TAKES_SEQUENCES };

const OnnxOp control_ops[] = {
    {"", "If", 1, OPSET_REVIEWED, 1, claim_if, .flags = IS_BRANCH | ANY_VALUE},
    {"", "Loop", 1, OPSET_REVIEWED, ANY_COUNT, claim_loop, FORM_LOOP, IS_LOOP | ANY_VALUE},
    {"", "Scan", 8, 8, ANY_COUNT, claim_scan, FORM_BATCHED_SCAN, IS_LOOP},
    {"", "Scan", 9, OPSET_REVIEWED, ANY_COUNT, claim_scan, FORM_SCAN, IS_LOOP | TAKES_STORAGE},
    {"", "SequenceMap", 17, OPSET_REVIEWED, ANY_COUNT, claim_sequence_map, FORM_SEQUENCE_MAP,
     IS_LOOP | ANY_VALUE},
    {0},
};
