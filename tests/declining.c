// Offers the registry nodes from an ONNX Runtime newer than any that exists, and prints each
// answer. A real one refuses a model whose nodes do not fit its schemas, so no model can hold
// these.
#include <stdio.h>

#include "onnx/registry.h"

static void lower(Lowering *l) {
  attr_int(l, "axis", 0);
  claim(l);
}

const OnnxOp sample_ops[] = {{"", "Sample", 13, 21, 1, lower}, {0}};

static void offer(int version, int inputs, const char *attribute) {
  Arena arena = {0};
  OnnxValue x = {"x", .type = {F32}}, *operands[] = {&x, &x};
  OnnxAttr attr = {attribute, ATTR_INT, 1, &(int64_t){0}};
  OnnxNode node = {.op = "Sample",
                   .domain = "",
                   .version = version,
                   .inputs = {operands, inputs},
                   .attrs = {&attr, 1}};
  const char *reason = onnx_decline_reason(&arena, &node);
  puts(reason ? reason : "claimed");
  arena_deinit(&arena);
}

int main(void) {
  offer(21, 1, "axis");
  offer(22, 1, "axis");
  offer(21, 2, "axis");
  offer(21, 1, "novelty");
  return 0;
}
