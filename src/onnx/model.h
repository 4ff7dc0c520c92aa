// Our copy of an ONNX graph, in an arena. Names are resolved: a value is one object wherever it is
// used, also in nested bodies.
#pragma once

#include "base/arena.h"
#include "base/dtype.h"

// How deep If, Loop and Scan may nest.
enum { MAX_NESTING = 64 };

typedef struct OnnxGraph OnnxGraph;

// What the model declares. Declared sizes may be wrong, so they are hints only.
typedef struct OnnxType {
  DType dtype;  // of the tensors; DTYPE_NONE for a map, or where the model does not say
  bool is_sequence, is_optional;
  int rank;                      // -1 if unknown
  const int64_t *dims;           // -1 if unknown
  const char *const *dim_names;  // "" if there is none
} OnnxType;

typedef struct OnnxTensor {
  DType dtype;
  int rank;
  const int64_t *dims;
  const void *data;
  size_t bytes;
} OnnxTensor;

typedef struct OnnxValue {
  const char *name;
  int id;  // from 0, over the whole model
  OnnxType type;
  bool is_constant;
  OnnxTensor constant;  // its data is ONNX Runtime's, and lasts only until the program is created
} OnnxValue;

typedef enum {
  ATTR_INT,
  ATTR_INTS,
  ATTR_FLOAT,
  ATTR_FLOATS,
  ATTR_STRING,
  ATTR_STRINGS,
  ATTR_TENSOR,
  ATTR_GRAPH,
  ATTR_OTHER,
} AttrType;

typedef struct OnnxAttr {
  const char *name;
  AttrType type;
  int count;  // of ints, floats or strings; 1 for a single one
  const int64_t *ints;
  const float *floats;
  const char **strings;
  OnnxTensor tensor;
  OnnxGraph *graph;
} OnnxAttr;

typedef VEC(OnnxValue *) OnnxValues;

typedef struct OnnxNode {
  const char *name, *op, *domain;
  const char *label;           // "node 'name' (Op)", for messages
  int version;                 // the opset in which this form of the operator came in
  OnnxValues inputs, outputs;  // NULL for one that is left out
  OnnxValues captures;         // what its bodies use from outside
  VEC(OnnxAttr) attrs;
} OnnxNode;

struct OnnxGraph {
  OnnxValues inputs, outputs;
  VEC(OnnxNode) nodes;  // each after those that it depends on
};

typedef struct OnnxModel {
  OnnxGraph graph;
  OnnxValues values;  // by id
  const struct Communicator *communicator;
} OnnxModel;

const OnnxAttr *onnx_attr(const OnnxNode *node, const char *name);  // or NULL
int64_t onnx_int(const OnnxNode *node, const char *name, int64_t otherwise);

static inline OnnxValue *onnx_value(const OnnxValues *values, int index) {
  return index < values->count ? values->items[index] : NULL;
}
