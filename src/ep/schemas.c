#include "ep/schemas.h"

#include <assert.h>
#include <pthread.h>
#include <string.h>

#include "onnx/communication.h"
#include "onnx/registry.h"

enum { DOMAINS = 2, MAX_SCHEMAS = 16 };

typedef struct {
  OrtCustomOp base;
  const OnnxOp *row;
} Schema;

// Session options may outlive the factory, so these last as long as the process.
static Schema schemas[MAX_SCHEMAS];
static OrtCustomOpDomain *domains[DOMAINS];
static Status trouble;

static const char *get_name(const OrtCustomOp *op) { return ((const Schema *)op)->row->name; }

static const char *on_cpu(const OrtCustomOp *op) {
  (void)op;
  return NULL;
}

static size_t count_inputs(const OrtCustomOp *op) { return ((const Schema *)op)->row->most_inputs; }

static size_t count_outputs(const OrtCustomOp *op) {
  (void)op;
  return 1;
}

static ONNXTensorElementDataType any_type(const OrtCustomOp *op, size_t index) {
  (void)op, (void)index;
  return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
}

// ONNX Runtime lets a required output be of any type only if an input gives that type.
static OrtCustomOpInputOutputCharacteristic presence(const OrtCustomOp *op, size_t index) {
  (void)index;
  return count_inputs(op) ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
}

static OrtMemType in_default_memory(const OrtCustomOp *op, size_t index) {
  (void)op, (void)index;
  return OrtMemTypeDefault;
}

static int first_version(const OrtCustomOp *op) { return ((const Schema *)op)->row->first; }

// A kernel is asked for only if we have declined the node.
static OrtStatus *refuse(const OrtCustomOp *op, const OrtApi *api, const OrtKernelInfo *info,
                         void **out_kernel) {
  (void)api, (void)info;
  *out_kernel = NULL;
  return to_ort(fail(STATUS_INVALID,
                     "only the MLX provider runs %s, and it declined the node: the option "
                     "claim_debug=1 says why",
                     get_name(op)));
}

static Status read_attribute(const OrtShapeInferContext *context, const char *name,
                             OrtOpAttrType type, int64_t *out_values, size_t *io_count) {
  const OrtOpAttr *attr;
  TRY(ORT(ShapeInferContext_GetAttribute, context, name, &attr));
  size_t bytes = 0;
  TRY(ORT(ReadOpAttr, attr, type, out_values, *io_count * sizeof *out_values, &bytes));
  *io_count = bytes / sizeof *out_values;
  return OK;
}

static Status describe_received(OrtShapeInferContext *context, OrtTensorTypeAndShapeInfo *info) {
  int64_t dtype, dims[MAX_MODEL_RANK];
  size_t one = 1, rank = MAX_MODEL_RANK;
  TRY(read_attribute(context, "dtype", ORT_OP_ATTR_INT, &dtype, &one));
  TRY(read_attribute(context, "shape", ORT_OP_ATTR_INTS, dims, &rank));
  const char *names[MAX_MODEL_RANK];
  for (size_t i = 0; i < rank; i++) names[i] = "";
  TRY(ORT(SetTensorElementType, info, (ONNXTensorElementDataType)dtype));
  TRY(ORT(SetDimensions, info, dims, rank));
  TRY(ORT(SetSymbolicDimensions, info, names, rank));
  return ORT(ShapeInferContext_SetOutputTypeShape, context, 0, info);
}

static OrtStatus *infer_received(const OrtCustomOp *op, OrtShapeInferContext *context) {
  (void)op;
  OrtTensorTypeAndShapeInfo *info = NULL;
  Status status = ORT(CreateTensorTypeAndShapeInfo, &info);
  if (!status) status = describe_received(context, info);
  ort->ReleaseTensorTypeAndShapeInfo(info);
  return to_ort(annotate(status, "Recv needs the attributes dtype and shape"));
}

static Status create_domains(void) {
  TRY(ORT(CreateCustomOpDomain, DISTRIBUTED, &domains[0]));
  TRY(ORT(CreateCustomOpDomain, MICROSOFT, &domains[1]));
  for (int i = 0; collective_ops[i].name; i++) {
    assert(i < MAX_SCHEMAS);
    const OnnxOp *row = &collective_ops[i];
    schemas[i] = (Schema){{.version = ORT_API_VERSION,
                           .GetName = get_name,
                           .GetExecutionProviderType = on_cpu,
                           .GetInputType = any_type,
                           .GetInputTypeCount = count_inputs,
                           .GetOutputType = any_type,
                           .GetOutputTypeCount = count_outputs,
                           .GetInputCharacteristic = presence,
                           .GetOutputCharacteristic = presence,
                           .GetInputMemoryType = in_default_memory,
                           .CreateKernelV2 = refuse,
                           .InferOutputShapeFn = row->most_inputs ? NULL : infer_received,
                           .GetStartVersion = first_version},
                          row};
    TRY(ORT(CustomOpDomain_Add, domains[!strcmp(row->domain, MICROSOFT)], &schemas[i].base));
  }
  return OK;
}

static void create_once(void) { trouble = create_domains(); }

OrtStatus *schemas_count_domains(OrtEpFactory *factory, size_t *out_count) {
  (void)factory;
  *out_count = DOMAINS;
  return NULL;
}

OrtStatus *schemas_get_domains(OrtEpFactory *factory, OrtCustomOpDomain **out_domains,
                               size_t count) {
  (void)factory;
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, create_once);
  if (trouble) return to_ort(fail(trouble->code, "%s", trouble->message));
  for (size_t i = 0; i < count && i < DOMAINS; i++) out_domains[i] = domains[i];
  return NULL;
}
