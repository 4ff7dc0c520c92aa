// A lowering's access to its node: types, attributes, the claim, and values.
#include "onnx/lowering.h"

#include <assert.h>
#include <string.h>

const OnnxAttr *onnx_attr(const OnnxNode *node, const char *name) {
  FOR_EACH (attr, node->attrs)
    if (!strcmp(attr->name, name)) return attr;
  return NULL;
}

int64_t onnx_int(const OnnxNode *node, const char *name, int64_t otherwise) {
  const OnnxAttr *attr = onnx_attr(node, name);
  return attr && attr->type == ATTR_INT ? attr->ints[0] : otherwise;
}

Value tensor_value(Graph *g, Node *node) {
  return (Value){VALUE_TENSOR, 1, arena_copy(g->arena, &node, sizeof(Node *))};
}

bool has_input(const Lowering *l, int index) { return onnx_value(&l->node->inputs, index); }
bool has_output(const Lowering *l, int index) { return onnx_value(&l->node->outputs, index); }

bool input_is_constant(const Lowering *l, int index) {
  return has_input(l, index) && l->node->inputs.items[index]->is_constant;
}

DType input_type(const Lowering *l, int index) {
  return has_input(l, index) ? l->node->inputs.items[index]->type.dtype : DTYPE_NONE;
}

DType output_type(const Lowering *l, int index) {
  return has_output(l, index) ? l->node->outputs.items[index]->type.dtype : DTYPE_NONE;
}

static uint64_t attr_bit(const Lowering *l, const OnnxAttr *attr) {
  return attr - l->node->attrs.items < 64 ? (uint64_t)1 << (attr - l->node->attrs.items) : 0;
}

void attr_ignore(Lowering *l, const char *name) {
  const OnnxAttr *attr = onnx_attr(l->node, name);
  if (attr) l->attrs_read |= attr_bit(l, attr);
}

const OnnxAttr *attr_find(Lowering *l, const char *name, AttrType type) {
  const OnnxAttr *attr = onnx_attr(l->node, name);
  if (attr && attr->type != type) decline(l, "attribute %s has an unexpected type", name);
  attr_ignore(l, name);
  return attr;
}

// The CPU provider takes another value than 0 or 1 as on for some of these, and as off for others.
static bool is_switch(const char *name) {
  static const char *const switches[] = {"across_channels",
                                         "antialias",
                                         "ceil_mode",
                                         "do_rotary",
                                         "interleaved",
                                         "inverse",
                                         "is_causal",
                                         "keepdims",
                                         "largest",
                                         "noop_with_empty_axes",
                                         "normalize_routing_weights",
                                         "normalize_variance",
                                         "onesided",
                                         "rotary_interleaved",
                                         "sorted",
                                         "training_mode",
                                         "unidirectional"};
  for (int i = 0; i < COUNT_OF(switches); i++)
    if (!strcmp(name, switches[i])) return true;
  return false;
}

int64_t attr_int(Lowering *l, const char *name, int64_t fallback) {
  const OnnxAttr *attr = attr_find(l, name, ATTR_INT);
  if (attr && (uint64_t)attr->ints[0] > 1 && !l->claimed && is_switch(name))
    decline(l, "attribute %s is neither 0 nor 1", name);
  return attr ? attr->ints[0] : fallback;
}

double attr_float(Lowering *l, const char *name, double fallback) {
  const OnnxAttr *attr = attr_find(l, name, ATTR_FLOAT);
  return attr ? attr->floats[0] : fallback;
}

const char *attr_string(Lowering *l, const char *name, const char *fallback) {
  const OnnxAttr *attr = attr_find(l, name, ATTR_STRING);
  return attr ? attr->strings[0] : fallback;
}

Ints attr_ints(Lowering *l, const char *name) {
  const OnnxAttr *attr = attr_find(l, name, ATTR_INTS);
  return attr ? (Ints){attr->count, attr->ints} : (Ints){0};
}

int attr_choice(Lowering *l, const char *name, const char *const *choices) {
  const char *chosen = attr_string(l, name, choices[0]);
  for (int i = 0; choices[i]; i++)
    if (!strcmp(chosen, choices[i])) return i;
  decline(l, "attribute %s is \"%s\"", name, chosen);
}

void decline(Lowering *l, const char *format, ...) {
  assert(!l->claimed && "a claimed node cannot be declined");
  va_list arguments;
  va_start(arguments, format);
  Status status = fail_va(STATUS_UNSUPPORTED, format, arguments);
  va_end(arguments);
  arena_raise(l->g->arena, status);
}

void claim(Lowering *l) {
  FOR_EACH (attr, l->node->attrs)
    if (!(l->attrs_read & attr_bit(l, attr))) decline(l, "attribute %s is unknown", attr->name);
  l->claimed = true;
  if (l->claiming) arena_raise(l->g->arena, OK);
}

Value input_value(Lowering *l, int index) {
  assert(l->claimed && "values exist only after the claim");
  return has_input(l, index) ? l->inputs[index] : (Value){0};
}

Node *optional_input(Lowering *l, int index) {
  Value value = input_value(l, index);
  if (value.kind == VALUE_SEQUENCE) ir_fail(l->g, "input %d is a sequence, not a tensor", index);
  return value.count ? value.items[0] : NULL;
}

Node *input(Lowering *l, int index) {
  Node *node = optional_input(l, index);
  if (!node) ir_fail(l->g, "input %d is missing", index);
  return node;
}

void output_value(Lowering *l, int index, Value value) {
  if (!has_output(l, index)) return;
  DType declared = output_type(l, index);
  for (int i = 0; i < value.count; i++) {
    const Node *item = value.items[i];
    if (item->dtype != dtype_carrier(declared))
      ir_fail(l->g, "output %d is %s, but the model declares %s", index, dtype_name(item->dtype),
              dtype_name(declared));
    if (ir_rank(item) > MAX_MODEL_RANK)
      ir_refuse(l->g, "output %d has more than %d axes", index, MAX_MODEL_RANK);
  }
  l->outputs[index] = value;
}

void output(Lowering *l, int index, Node *node) {
  output_value(l, index, tensor_value(l->g, node));
}

Node *unpack_storage(Graph *g, Node *bytes, DType dtype, Shape shape) {
  Sym *count = shape_product(g, &shape, 0, shape.rank);
  return ir_reshape(g, ir_unpack(g, bytes, dtype_bits(dtype), dtype_carrier(dtype), count), shape);
}

Node *pack_storage(Graph *g, Node *x, DType dtype) {
  return ir_pack(g, ir_flatten(g, x, 0, ir_rank(x)), dtype_bits(dtype));
}

Node *tensor_node(Graph *g, const OnnxTensor *tensor) {
  Shape shape = shape_of_ints(g, tensor->dims, tensor->rank);
  if (dtype_bits(tensor->dtype) >= 8)
    return ir_table(g, dtype_carrier(tensor->dtype), shape, tensor->data);
  Node *bytes = ir_table(g, U8, SHAPE(sym_int(g, (int64_t)tensor->bytes)), tensor->data);
  return unpack_storage(g, bytes, tensor->dtype, shape);
}
