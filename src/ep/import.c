#include "ep/import.h"

#include <string.h>

#include "base/map.h"
#include "distributed/models.h"

typedef struct Scope {
  struct Scope *outer;
  OnnxNode *owner;  // the node whose body this is
  int depth;
  Map names, captured;
} Scope;

typedef struct {
  Arena *arena;
  OnnxModel *model;
  bool with_data;
} Importer;

#define CALL(im, name, ...) arena_check((im)->arena, ORT(name, __VA_ARGS__))

// Declares `items` and `count`, and fills them by a pair of calls such as Node_GetNumInputs and
// Node_GetInputs.
#define LIST(im, Type, items, count, Owner, what, owner)      \
  size_t count;                                               \
  CALL(im, Owner##_GetNum##what, owner, &(count));            \
  const Type **items = NEW((im)->arena, const Type *, count); \
  CALL(im, Owner##_Get##what, owner, items, count)

static const char *copy_text(Importer *im, const char *text) {
  return arena_copy(im->arena, text, strlen(text) + 1);
}

static void import_tensor_type(Importer *im, const OrtTypeInfo *info, OnnxType *type) {
  const OrtTensorTypeAndShapeInfo *tensor;
  ONNXTensorElementDataType element;
  size_t rank;
  CALL(im, CastTypeInfoToTensorInfo, info, &tensor);
  CALL(im, GetTensorElementType, tensor, &element);
  type->dtype = dtype_from_ort(element);
  if (!ort->TensorTypeAndShape_HasShape(tensor)) return;
  CALL(im, GetDimensionsCount, tensor, &rank);
  int64_t *dims = NEW(im->arena, int64_t, rank);
  const char **names = NEW(im->arena, const char *, rank);
  CALL(im, GetDimensions, tensor, dims, rank);
  CALL(im, GetSymbolicDimensions, tensor, names, rank);
  for (size_t i = 0; i < rank; i++) names[i] = copy_text(im, names[i] ? names[i] : "");
  type->rank = (int)rank;
  type->dims = dims;
  type->dim_names = names;
}

static void import_type(Importer *im, const OrtTypeInfo *info, OnnxType *type) {
  ONNXType kind;
  CALL(im, GetOnnxTypeFromTypeInfo, info, &kind);
  OrtTypeInfo *inner = NULL;
  if (kind == ONNX_TYPE_TENSOR) {
    import_tensor_type(im, info, type);
  } else if (kind == ONNX_TYPE_SEQUENCE && !type->is_sequence) {
    const OrtSequenceTypeInfo *sequence;
    CALL(im, CastTypeInfoToSequenceTypeInfo, info, &sequence);
    CALL(im, GetSequenceElementType, sequence, &inner);
    type->is_sequence = true;
  } else if (kind == ONNX_TYPE_OPTIONAL && !type->is_optional && !type->is_sequence) {
    const OrtOptionalTypeInfo *optional;
    CALL(im, CastTypeInfoToOptionalTypeInfo, info, &optional);
    CALL(im, GetOptionalContainedTypeInfo, optional, &inner);
    type->is_optional = true;
  }
  if (!inner) return;
  import_type(im, inner, type);
  ort->ReleaseTypeInfo(inner);
}

// The data stays ONNX Runtime's.
static OnnxTensor import_tensor(Importer *im, const OrtValue *value) {
  ONNXTensorElementDataType element;
  const int64_t *dims;
  size_t rank;
  CALL(im, GetTensorElementTypeAndShapeDataReference, value, &element, &dims, &rank);
  OnnxTensor tensor = {dtype_from_ort(element), (int)rank,
                       arena_copy(im->arena, dims, rank * sizeof *dims)};
  if (!dtype_carrier(tensor.dtype)) return tensor;
  CALL(im, GetTensorSizeInBytes, value, &tensor.bytes);
  if (tensor.bytes) CALL(im, GetTensorData, value, &tensor.data);
  return tensor;
}

static const char *name_of(Importer *im, const OrtValueInfo *info) {
  const char *name = "";
  if (info) CALL(im, GetValueInfoName, info, &name);
  return name;
}

static OnnxValue *define(Importer *im, Scope *scope, const OrtValueInfo *info) {
  const char *name = name_of(im, info);
  if (!*name) return NULL;
  OnnxValue *value = NEW(im->arena, OnnxValue, 1);
  *value = (OnnxValue){copy_text(im, name), im->model->values.count, .type.rank = -1};
  VEC_PUSH(im->arena, im->model->values, value);
  *map_slot(im->arena, &scope->names, name, strlen(name)) = value;
  const OrtTypeInfo *type = NULL;
  status_free(ORT(GetValueInfoTypeInfo, info, &type));  // a value may have none
  if (type) import_type(im, type, &value->type);
  return value;
}

// Constants are defined where they are first used: a body's list of initializers lacks outer ones.
static OnnxValue *define_constant(Importer *im, Scope *scope, const OrtValueInfo *info) {
  OnnxValue *value = define(im, scope, info);
  value->is_constant = true;
  if (im->with_data) {
    const OrtValue *data;
    CALL(im, ValueInfo_GetInitializerValue, info, &data);
    value->constant = import_tensor(im, data);
  }
  return value;
}

static OnnxValue *find(Importer *im, Scope *scope, const char *name) {
  OnnxValue *value = map_get(&scope->names, name, strlen(name));
  if (value || !scope->outer) return value;
  value = find(im, scope->outer, name);
  if (value && !value->is_constant && !map_get(&scope->captured, name, strlen(name))) {
    *map_slot(im->arena, &scope->captured, name, strlen(name)) = value;
    VEC_PUSH(im->arena, scope->owner->captures, value);
  }
  return value;
}

static OnnxValue *resolve(Importer *im, Scope *scope, const OrtValueInfo *info) {
  const char *name = name_of(im, info);
  if (!*name) return NULL;
  bool is_constant, is_outer;
  CALL(im, ValueInfo_IsConstantInitializer, info, &is_constant);
  CALL(im, ValueInfo_IsFromOuterScope, info, &is_outer);
  // A body's own constant hides an outer value of its name.
  OnnxValue *value =
      is_constant && !is_outer ? map_get(&scope->names, name, strlen(name)) : find(im, scope, name);
  if (value) return value;
  if (is_constant) return define_constant(im, scope, info);
  if (im->with_data)
    arena_raise(im->arena, fail(STATUS_INTERNAL, "value '%s' is used before it is set", name));
  while (scope->outer) scope = scope->outer;
  return define(im, scope, info);  // an initializer that the caller may override
}

static void import_strings(Importer *im, OnnxAttr *attr, const char *data, size_t size) {
  VEC(const char *) strings = {0};
  for (size_t at = 0; at < size || (attr->type == ATTR_STRING && !strings.count);
       at += strlen(data + at) + 1)
    VEC_PUSH(im->arena, strings, data + at);
  attr->strings = strings.items;
  attr->count = strings.count;
}

static void import_attribute_data(Importer *im, const OrtOpAttr *source, OrtOpAttrType type,
                                  OnnxAttr *attr) {
  size_t size = 0;
  status_free(ORT(ReadOpAttr, source, type, NULL, 0, &size));  // it fails, and gives the size
  char *data = NEW(im->arena, char, size + 1);
  if (size) CALL(im, ReadOpAttr, source, type, data, size, &size);
  if (attr->type == ATTR_INT || attr->type == ATTR_INTS) {
    attr->ints = (const int64_t *)(void *)data;
    attr->count = (int)(size / sizeof(int64_t));
  } else if (attr->type == ATTR_FLOAT || attr->type == ATTR_FLOATS) {
    attr->floats = (const float *)(void *)data;
    attr->count = (int)(size / sizeof(float));
  } else {
    import_strings(im, attr, data, size);
  }
}

static OnnxAttr import_attribute(Importer *im, const OrtOpAttr *source) {
  static const AttrType types[] = {ATTR_OTHER,  ATTR_INT,     ATTR_INTS,  ATTR_FLOAT, ATTR_FLOATS,
                                   ATTR_STRING, ATTR_STRINGS, ATTR_GRAPH, ATTR_TENSOR};
  const char *name;
  OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
  CALL(im, OpAttr_GetName, source, &name);
  status_free(ORT(OpAttr_GetType, source, &type));  // it fails on the kinds that it has no name for
  OnnxAttr attr = {.name = copy_text(im, name),
                   .type = (int)type < COUNT_OF(types) ? types[type] : ATTR_OTHER};
  if (attr.type == ATTR_TENSOR) {
    OrtValue *value;
    CALL(im, OpAttr_GetTensorAttributeAsOrtValue, source, &value);
    attr.tensor = import_tensor(im, value);
    attr.tensor.data = arena_copy(im->arena, attr.tensor.data, attr.tensor.bytes);
    ort->ReleaseValue(value);
  } else if (attr.type != ATTR_GRAPH && attr.type != ATTR_OTHER) {
    import_attribute_data(im, source, type, &attr);
  }
  return attr;
}

static const OrtNode **import_graph(Importer *im, Scope *scope, const OrtGraph *source,
                                    const OrtNode *fused, OnnxGraph *graph);

static void import_bodies(Importer *im, Scope *scope, const OrtNode *source, OnnxNode *node) {
  size_t count;
  CALL(im, Node_GetNumSubgraphs, source, &count);
  if (!count) return;
  const OrtGraph **bodies = NEW(im->arena, const OrtGraph *, count);
  const char **names = NEW(im->arena, const char *, count);
  CALL(im, Node_GetSubgraphs, source, bodies, count, names);
  if (scope->depth == MAX_NESTING)
    arena_raise(im->arena, fail(STATUS_UNSUPPORTED, "%s: bodies nest more than %d deep",
                                node->label, MAX_NESTING));
  for (size_t i = 0; i < count; i++) {
    OnnxAttr *attr = (OnnxAttr *)onnx_attr(node, names[i]);
    attr->graph = NEW(im->arena, OnnxGraph, 1);
    import_graph(im, &(Scope){scope, node, scope->depth + 1}, bodies[i], NULL, attr->graph);
  }
}

static OnnxNode import_node(Importer *im, Scope *scope, const OrtNode *source) {
  const char *name, *op, *domain;
  OnnxNode node = {0};
  CALL(im, Node_GetName, source, &name);
  CALL(im, Node_GetOperatorType, source, &op);
  CALL(im, Node_GetDomain, source, &domain);
  CALL(im, Node_GetSinceVersion, source, &node.version);
  LIST(im, OrtValueInfo, inputs, input_count, Node, Inputs, source);
  LIST(im, OrtValueInfo, outputs, output_count, Node, Outputs, source);
  LIST(im, OrtOpAttr, attrs, attr_count, Node, Attributes, source);
  node.name = copy_text(im, *name || !output_count ? name : name_of(im, outputs[0]));
  node.op = copy_text(im, op);
  node.domain = copy_text(im, strcmp(domain, "ai.onnx") ? domain : "");
  node.label = arena_format(im->arena, "node '%s' (%s)", node.name, op);
  for (size_t i = 0; i < input_count; i++)
    VEC_PUSH(im->arena, node.inputs, resolve(im, scope, inputs[i]));
  for (size_t i = 0; i < attr_count; i++)
    VEC_PUSH(im->arena, node.attrs, import_attribute(im, attrs[i]));
  import_bodies(im, scope, source, &node);
  for (size_t i = 0; i < output_count; i++)
    VEC_PUSH(im->arena, node.outputs, define(im, scope, outputs[i]));
  return node;
}

static const OrtNode **import_nodes(Importer *im, Scope *scope, const OrtGraph *source,
                                    OnnxGraph *graph) {
  LIST(im, OrtNode, nodes, count, Graph, Nodes, source);
  size_t *places = NEW(im->arena, size_t, count);
  for (size_t i = 0; i < count; i++) {
    VEC_PUSH(im->arena, graph->nodes, import_node(im, scope, nodes[i]));
    CALL(im, Node_GetId, nodes[i], &places[i]);
  }
  const int *order = order_communication(im->arena, graph, places);
  const OrtNode **ordered = NEW(im->arena, const OrtNode *, count);
  for (size_t i = 0; i < count; i++) ordered[i] = nodes[order[i]];
  return ordered;
}

static const OrtNode **import_graph(Importer *im, Scope *scope, const OrtGraph *source,
                                    const OrtNode *fused, OnnxGraph *graph) {
  size_t input_count, output_count;
  arena_check(im->arena, fused ? ORT(Node_GetNumInputs, fused, &input_count)
                               : ORT(Graph_GetNumInputs, source, &input_count));
  arena_check(im->arena, fused ? ORT(Node_GetNumOutputs, fused, &output_count)
                               : ORT(Graph_GetNumOutputs, source, &output_count));
  const OrtValueInfo **inputs = NEW(im->arena, const OrtValueInfo *, input_count),
                     **outputs = NEW(im->arena, const OrtValueInfo *, output_count);
  arena_check(im->arena, fused ? ORT(Node_GetInputs, fused, inputs, input_count)
                               : ORT(Graph_GetInputs, source, inputs, input_count));
  arena_check(im->arena, fused ? ORT(Node_GetOutputs, fused, outputs, output_count)
                               : ORT(Graph_GetOutputs, source, outputs, output_count));
  for (size_t i = 0; i < input_count; i++) {
    bool is_constant = false;  // before IR version 4, initializers are listed as inputs too
    if (!fused) CALL(im, ValueInfo_IsConstantInitializer, inputs[i], &is_constant);
    if (!is_constant) VEC_PUSH(im->arena, graph->inputs, define(im, scope, inputs[i]));
  }
  const OrtNode **nodes = import_nodes(im, scope, source, graph);
  for (size_t i = 0; i < output_count; i++)
    VEC_PUSH(im->arena, graph->outputs, resolve(im, scope, outputs[i]));
  return nodes;
}

OnnxModel *import_model(Arena *arena, const OrtGraph *graph, const OrtNode *fused,
                        const OrtNode ***out_nodes) {
  Importer im = {arena, NEW(arena, OnnxModel, 1), fused != NULL};
  const OrtNode **nodes = import_graph(&im, &(Scope){0}, graph, fused, &im.model->graph);
  im.model->communicator = &world_communicator;
  if (fused) arena_check(arena, check_ranks(&im.model->graph));
  if (out_nodes) *out_nodes = nodes;
  return im.model;
}
