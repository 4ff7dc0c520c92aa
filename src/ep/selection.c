#include "ep/selection.h"

#include <inttypes.h>
#include <string.h>

#include "onnx/communication.h"

Selection select_device(const Options *options) {
  if (options->device == DEVICE_CPU || options->device == DEVICE_OFF) return (Selection){0};
  Gpu *gpus;
  int count;
  Status trouble = gpu_kind.usable(&gpus, &count);
  for (int i = 0; i < count; i++) {
    if (gpus[i].index != options->device_id) continue;
    if (gpu_kind.probe) trouble = gpu_kind.probe(&gpus[i]);
    return (Selection){trouble ? NULL : &gpus[i], trouble, true};
  }
  if (!trouble)
    trouble = fail(STATUS_INVALID, "device_id is %" PRId64 ", which is none of the %d usable GPUs",
                   options->device_id, count);
  return (Selection){NULL, trouble, gpu_kind.is_present()};
}

static bool computes_in_bfloat16(const OnnxNode *node) {
  const OnnxValue *result = onnx_value(&node->outputs, 0);
  static const char *const arithmetic[] = {"Add",  "Sub",  "Mul",     "Div",    "MatMul",
                                           "Gemm", "Conv", "Sigmoid", "Softmax"};
  for (int i = 0; result && result->type.dtype == BF16 && i < COUNT_OF(arithmetic); i++)
    if (!strcmp(node->op, arithmetic[i])) return true;
  return false;
}

bool cpu_provider_lacks(const OnnxGraph *graph) {
  FOR_EACH (node, graph->nodes) {
    if (computes_in_bfloat16(node) || !strcmp(node->op, "PagedAttention")) return true;
    if (node_communicates(node)) return true;
    FOR_EACH (attr, node->attrs)
      if (attr->graph && cpu_provider_lacks(attr->graph)) return true;
  }
  return false;
}
