// The operators of ai.onnx.ml that prepare numeric features.
#include <math.h>
#include <stdlib.h>

#include "ir/indices.h"
#include "onnx/classical.h"
#include "onnx/numerics.h"
#include "onnx/registry.h"

static void lower_array_feature_extractor(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *indices = ir_flatten(g, input(l, 1), 0, ir_rank(input(l, 1)));
  indices = check_below(g, indices, ir_dim(g, x, -1), "an index is out of range");
  output(l, 0, ir_gather(g, ir_rank(x) == 1 ? ir_unsqueeze(g, x, 0) : x, indices, -1));
}

static void lower_binarizer(Lowering *l) {
  double threshold = attr_float(l, "threshold", 0);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  if (!dtype_is_float(x->dtype)) threshold = floor(threshold);
  output(l, 0, ir_cast(g, ir_binary(g, OP_LT, ir_float(g, x->dtype, threshold), x), x->dtype));
}

// Each input is cut or padded to its width.
static void lower_feature_vectorizer(Lowering *l) {
  Ints widths = attr_ints(l, "inputdimensions");
  if (widths.count != input_count(l)) decline(l, "inputdimensions does not list every input");
  for (int i = 0; i < widths.count; i++)
    if (widths.items[i] < 0 || widths.items[i] > MAX_DIMENSION)
      decline(l, "inputdimensions holds a size that is out of range");
  claim(l);
  Graph *g = l->g;
  Node **parts = NEW(g->arena, Node *, widths.count);
  for (int i = 0; i < widths.count; i++) {
    Node *x = samples_input(l, i);
    Sym *missing = sym_sub(g, sym_int(g, widths.items[i]), ir_dim(g, x, 1));
    parts[i] = ir_pad(g, x, 1, sym_int(g, 0), missing, NULL);
  }
  output(l, 0, ir_concat(g, parts, widths.count, 1));
}

// `values` holds one number for all features of `x`, or one for each.
static Node *per_feature(Graph *g, Node *values, const Node *x) {
  if (sym_is(ir_dim(g, values, 0), 1)) {
    values = ir_reshape(g, values, SCALAR_SHAPE);
  } else if (!guard_equal(g, ir_dim(g, values, 0), ir_dim(g, x, -1))) {
    ir_fail(g, "an attribute of shape %s does not fit the features of shape %s",
            shape_text(g, &values->shape), shape_text(g, &x->shape));
  }
  return ir_cast(g, values, x->dtype);
}

static void lower_imputer(Lowering *l) {
  Floats floats = attr_floats(l, "imputed_value_floats");
  Ints ints = attr_ints(l, "imputed_value_int64s");
  double missing_float = attr_float(l, "replaced_value_float", 0);
  int64_t missing_int = attr_int(l, "replaced_value_int64", 0);
  bool is_float = dtype_is_float(input_type(l, 0));
  if (!(is_float ? floats.count : ints.count)) decline(l, "it has no values of the input's type");
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  Node *missing =
      is_float ? ir_float(g, x->dtype, missing_float) : ir_int(g, x->dtype, missing_int);
  Node *is_missing =
      is_float && isnan(missing_float) ? ir_is_nan(g, x) : ir_binary(g, OP_EQ, x, missing);
  Node *values = per_feature(g, is_float ? floats_node(g, floats) : ints_node(g, ints), x);
  output(l, 0, ir_select(g, is_missing, values, x));
}

static void lower_scaler(Lowering *l) {
  Floats offset = attr_floats(l, "offset"), scale = attr_floats(l, "scale");
  claim(l);
  Graph *g = l->g;
  Node *x = ir_cast(g, input(l, 0), input_type(l, 0) == F64 ? F64 : F32);
  if (offset.count) x = ir_sub(g, x, per_feature(g, floats_node(g, offset), x));
  if (scale.count) x = ir_mul(g, x, per_feature(g, floats_node(g, scale), x));
  output(l, 0, ir_cast(g, x, F32));
}

// A row whose norm is 0 stays as it is.
static void lower_normalizer(Lowering *l) {
  enum { MAX, L1, L2 };
  int kind = attr_choice(l, "norm", (const char *[]){"MAX", "L1", "L2", NULL});
  claim(l);
  Graph *g = l->g;
  Node *x = ir_cast(g, input(l, 0), F32);
  Node *terms = kind == MAX ? x : kind == L1 ? ir_unary(g, OP_ABS, x) : ir_mul(g, x, x);
  Node *norm =
      ir_reduce(g, kind == MAX ? OP_MAX : OP_ADD, terms, axis_bit(ir_axis(g, -1, ir_rank(x))));
  if (kind == L2) norm = ir_unary(g, OP_SQRT, norm);
  output(l, 0, ir_div(g, x, ir_select(g, norm, norm, ir_float(g, F32, 1))));
}

static void lower_one_hot_encoder(Lowering *l) {
  Ints categories = attr_ints(l, "cats_int64s");
  bool allows_others = attr_int(l, "zeros", 1);
  if (!categories.count) decline(l, "it has no integer categories");
  claim(l);
  Graph *g = l->g;
  Node *x = ir_unsqueeze(g, ir_cast(g, input(l, 0), I64), -1), *known = ints_node(g, categories);
  if (!allows_others) {
    Node *ok = ir_reduce(g, OP_MAX, ir_binary(g, OP_EQ, x, known), axis_bit(ir_rank(x) - 1));
    x = ir_check(g, x, ok, 0, "a category is unknown", NULL);
  }
  output(l, 0, ir_cast(g, ir_binary(g, OP_EQ, x, known), F32));
}

// ---- LabelEncoder

// The elements of whichever of an attribute's three forms the node has.
typedef struct {
  DType dtype;
  int64_t count;
  const void *data;
} List;

static List attr_list(Lowering *l, const char *floats_name, const char *ints_name,
                      const char *tensor_name) {
  Floats floats = attr_floats(l, floats_name);
  Ints ints = attr_ints(l, ints_name);
  const OnnxAttr *attr = attr_find(l, tensor_name, ATTR_TENSOR);
  if (floats.count) return (List){F32, floats.count, floats.items};
  if (ints.count || !attr) return (List){I64, ints.count, ints.items};
  DType dtype = attr->tensor.dtype;
  if (!dtype_is_float(dtype) && !dtype_is_integer(dtype))
    decline(l, "attribute %s holds %s", tensor_name, dtype_name(dtype));
  return (List){dtype, (int64_t)attr->tensor.bytes / dtype_size(dtype), attr->tensor.data};
}

static Scalar list_item(List list, int64_t index, DType dtype) {
  return scalar_cast(scalar_load(list.data, list.dtype, index), list.dtype, dtype);
}

typedef struct {
  Scalar key, value;
  int64_t order, precedence;  // integers that sort as the keys do, and then as repeats of one key
} Entry;

static int compare_entries(const void *left, const void *right) {
  const Entry *a = left, *b = right;
  if (a->order != b->order) return a->order < b->order ? -1 : 1;
  return (a->precedence > b->precedence) - (a->precedence < b->precedence);
}

// By key, with NaN last. Of a repeated key, the entry that counts comes last: the node's last from
// version 4, and before that its first.
static Entry *sorted_entries(Lowering *l, List keys, List values) {
  Entry *entries = NEW(l->g->arena, Entry, keys.count);
  for (int64_t i = 0; i < keys.count; i++) {
    Scalar key = list_item(keys, i, input_type(l, 0));
    int64_t order = scalar_order(key, input_type(l, 0));
    entries[i] =
        (Entry){key, list_item(values, i, output_type(l, 0)), order, l->version < 4 ? -i : i};
  }
  qsort(entries, keys.count, sizeof *entries, compare_entries);
  return entries;
}

// The value of each of `x` [1, n] among sorted entries without NaN, or `fallback`.
static Node *look_up(Graph *g, Node *x, const Entry *entries, int64_t count, Node *fallback) {
  if (!count) return ir_broadcast(g, fallback, x->shape);
  void *keys = NEW(g->arena, Scalar, count), *values = NEW(g->arena, Scalar, count);
  for (int64_t i = 0; i < count; i++) {
    scalar_store(keys, x->dtype, i, entries[i].key);
    scalar_store(values, fallback->dtype, i, entries[i].value);
  }
  Shape shape = SHAPE(sym_int(g, count));
  Node *known = ir_table(g, x->dtype, shape, keys);
  // The last key that does not exceed x is the first whose successor does.
  Node *successors = ir_pad(g, known, 0, sym_int(g, -1), sym_int(g, 1), NULL);
  Node *places = first_above(g, ir_unsqueeze(g, successors, 0), x);
  Node *found = ir_binary(g, OP_EQ, ir_gather(g, known, places, 0), x);
  return ir_select(g, found, ir_gather(g, ir_table(g, fallback->dtype, shape, values), places, 0),
                   fallback);
}

static void lower_label_encoder(Lowering *l) {
  List keys = attr_list(l, "keys_floats", "keys_int64s", "keys_tensor");
  List values = attr_list(l, "values_floats", "values_int64s", "values_tensor");
  List given = attr_list(l, "", "", "default_tensor");
  double default_float = attr_float(l, "default_float", -0.0);
  int64_t default_int = attr_int(l, "default_int64", -1);
  attr_ignore(l, "default_string");  // the output is no string
  if (keys.count != values.count) decline(l, "its keys and values differ in number");
  claim(l);
  Graph *g = l->g;
  DType dtype = output_type(l, 0);
  Node *fallback = given.count             ? ir_scalar(g, dtype, list_item(given, 0, dtype))
                   : dtype_is_float(dtype) ? ir_float(g, dtype, default_float)
                                           : ir_int(g, dtype, default_int);
  Node *x = input(l, 0), *row = ir_unsqueeze(g, ir_flatten(g, x, 0, ir_rank(x)), 0);
  const Entry *entries = sorted_entries(l, keys, values);
  int64_t count = keys.count;
  while (count && dtype_is_float(x->dtype) && isnan(scalar_as_double(entries[count - 1].key)))
    count--;
  Node *y = look_up(g, row, entries, count, fallback);
  if (count < keys.count)
    y = ir_select(g, ir_is_nan(g, row), ir_scalar(g, dtype, entries[keys.count - 1].value), y);
  output(l, 0, ir_reshape(g, y, x->shape));
}

const OnnxOp features_ops[] = {
    {ONNX_ML, "ArrayFeatureExtractor", 1, 1, 2, lower_array_feature_extractor},
    {ONNX_ML, "Binarizer", 1, 1, 1, lower_binarizer},
    {ONNX_ML, "FeatureVectorizer", 1, 1, ANY_COUNT, lower_feature_vectorizer},
    {ONNX_ML, "Imputer", 1, 1, 1, lower_imputer},
    {ONNX_ML, "LabelEncoder", 2, 4, 1, lower_label_encoder},
    {ONNX_ML, "Normalizer", 1, 1, 1, lower_normalizer},
    {ONNX_ML, "OneHotEncoder", 1, 1, 1, lower_one_hot_encoder},
    {ONNX_ML, "Scaler", 1, 1, 1, lower_scaler},
    {0},
};
