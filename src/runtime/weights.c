#include "runtime/weights.h"

#include <stdlib.h>
#include <string.h>

#include "base/parallel.h"
#include "onnx/quantization.h"
#include "onnx/registry.h"
#include "runtime/repacking.h"

// Constants up to this size keep a copy on the host, where lowerings can read them.
enum { HOST_COPY_BYTES = 64 << 10 };

// Weights that are stored one after another.
typedef struct {
  Constant data;
  int64_t rows;
  VEC(Weight *) weights;
  bool is_exposed;  // to something other than a product
} Stack;

struct Weight {
  const OnnxTensor *tensor;
  bool permuted;
  int64_t perm[MAX_RANK];
  Repacking repacking;  // zeroed for none
  Stack *stack;
  int64_t first_row;
  size_t offset;
};

typedef struct {
  Weights *weights;
  Arena *arena;
  Backend *backend;
  Map stacks;
  const OnnxNode **decoders;  // by value: the DequantizeLinear that gives it
  VEC(Weight *) all;
} Packer;

static int64_t stored_dim(const Weight *weight, int axis) {
  return weight->tensor->dims[weight->permuted ? weight->perm[axis] : axis];
}

static Weight *add_weight(Packer *p, const OnnxValue *value, Stack **stack) {
  if (!*stack) {
    *stack = NEW(p->arena, Stack, 1);
    (*stack)->data.key = (uint64_t)value->id;
    VEC_PUSH(p->arena, p->weights->stored, &(*stack)->data);
  }
  Weight *weight = p->weights->by_value[value->id] = NEW(p->arena, Weight, 1);
  *weight = (Weight){&value->constant, .stack = *stack, .first_row = (*stack)->rows,
                     .offset = (*stack)->data.bytes};
  (*stack)->data.bytes += value->constant.bytes;
  VEC_PUSH(p->arena, p->all, weight);
  VEC_PUSH(p->arena, (*stack)->weights, weight);
  return weight;
}

// The first user with a wish decides; any other gets its layout by a transpose.
static void follow_wish(Packer *p, const OnnxNode *node, const OnnxValue *value,
                        const WeightLayout *layout) {
  if (!value || !value->is_constant || p->weights->by_value[value->id]) return;
  const OnnxTensor *tensor = &value->constant;
  int64_t perm[MAX_RANK] = {0};
  if (!tensor->bytes || !tensor->rank || dtype_bits(tensor->dtype) < 8 ||
      !layout->permutation(node, tensor->rank, perm))
    return;
  Stack *alone = NULL, **stack = &alone;
  if (layout->stacks && tensor->rank == 2 && node->inputs.items[0]) {
    int64_t key[] = {node->inputs.items[0]->id, tensor->dtype, tensor->dims[perm[1]]};
    stack = (Stack **)map_slot(p->arena, &p->stacks, key, sizeof key);
  }
  Weight *weight = add_weight(p, value, stack);
  for (int i = 0; i < tensor->rank; i++) weight->permuted |= (weight->perm[i] = perm[i]) != i;
  weight->stack->rows += stored_dim(weight, 0);
}

static const OnnxNode *decoder_of(const Packer *p, const OnnxNode *node, int input) {
  const OnnxValue *value = onnx_value(&node->inputs, input);
  return value ? p->decoders[value->id] : NULL;
}

// A product of two dequantized factors may take bytes as they are.
static void follow_decoded_wish(Packer *p, const OnnxNode *product) {
  static const WeightLayout by_output = {.permutation = store_outputs_first};
  const OnnxNode *decoder = decoder_of(p, product, 1);
  Repacking repacking;
  if (!decoder || !repacking_of(decoder, product, &repacking)) return;
  const OnnxValue *value = decoder->inputs.items[0];
  if (!decoder_of(p, product, 0) && !p->weights->by_value[value->id]) {
    Weight *weight = add_weight(p, value, &(Stack *){NULL});
    weight->repacking = repacking;
    weight->stack->data.bytes = repacking.rows * repacking.row_bytes;
  }
  FOR_EACH (input, decoder->inputs) follow_wish(p, product, *input, &by_output);
}

static void follow_wishes(Packer *p, const OnnxGraph *graph) {
  FOR_EACH (node, graph->nodes) {
    const OnnxOp *op = onnx_find_op(node);
    if (op && op->weight)
      follow_wish(p, node, onnx_value(&node->inputs, op->weight->input), op->weight);
    if (!strcmp(node->op, "MatMul") || !strcmp(node->op, "Gemm")) follow_decoded_wish(p, node);
    if (!strcmp(node->op, "DequantizeLinear") && onnx_value(&node->outputs, 0))
      p->decoders[node->outputs.items[0]->id] = node;
    FOR_EACH (attr, node->attrs)
      if (attr->graph) follow_wishes(p, attr->graph);
  }
}

static void expose(const Packer *p, const OnnxValue *value) {
  if (value && value->is_constant) p->weights->by_value[value->id]->stack->is_exposed = true;
}

static void find_exposed(const Packer *p, const OnnxGraph *graph) {
  FOR_EACH (output, graph->outputs) expose(p, *output);
  FOR_EACH (node, graph->nodes) {
    const OnnxOp *op = onnx_find_op(node);
    for (int i = 0; i < node->inputs.count; i++)
      if (!op || !op->weight || i != op->weight->input) expose(p, node->inputs.items[i]);
    FOR_EACH (attr, node->attrs)
      if (attr->graph) find_exposed(p, attr->graph);
  }
}

typedef struct {
  int rank;
  size_t size;
  int64_t dims[MAX_RANK], from[MAX_RANK], to[MAX_RANK];  // the strides are in bytes
} Permutation;

// Halves the longest axis until a block fits the cache, whichever axes are contiguous.
static void permute(Permutation p, char *to, const char *from) {
  enum { BLOCK_EDGE = 32 };
  int longest = 0, last = p.rank - 1;
  for (int i = 0; i < p.rank; i++) longest = p.dims[i] > p.dims[longest] ? i : longest;
  if (p.dims[longest] > BLOCK_EDGE) {
    int64_t whole = p.dims[longest], half = p.dims[longest] = whole / 2;
    permute(p, to, from);
    p.dims[longest] = whole - half;
    permute(p, to + half * p.to[longest], from + half * p.from[longest]);
    return;
  }
  for (int64_t at[MAX_RANK] = {0}, axis = 0; axis >= 0;) {
    for (int64_t i = 0; i < p.dims[last]; i++) {
      const char *source = from + i * p.from[last];
      switch (p.size) {  // constant sizes compile to single moves
        case 2: memcpy(to + 2 * i, source, 2); break;
        case 4: memcpy(to + 4 * i, source, 4); break;
        default: memcpy(to + p.size * i, source, p.size);
      }
    }
    for (axis = last - 1; axis >= 0; axis--) {
      int64_t moved = ++at[axis] < p.dims[axis] ? 1 : 1 - p.dims[axis];
      to += moved * p.to[axis], from += moved * p.from[axis];
      if (at[axis] < p.dims[axis]) break;
      at[axis] = 0;
    }
  }
}

static void write_permuted(const Weight *weight, char *to) {
  const OnnxTensor *tensor = weight->tensor;
  Permutation p = {.rank = tensor->rank, .size = dtype_size(tensor->dtype)};
  int64_t strides[MAX_RANK];
  for (int64_t i = p.rank - 1, from = (int64_t)p.size, next = from; i >= 0; i--) {
    strides[i] = from, from *= tensor->dims[i];
    p.dims[i] = stored_dim(weight, (int)i);
    p.to[i] = next, next *= p.dims[i];
  }
  for (int i = 0; i < p.rank; i++) p.from[i] = strides[weight->perm[i]];
  permute(p, to, tensor->data);
}

// The back end sees the whole stack at once.
static Status store_recoded(Backend *backend, Stack *stack) {
  Constant *data = &stack->data;
  char *bytes = malloc(data->bytes);
  if (!bytes) return out_of_memory();
  FOR_EACH (each, stack->weights) {
    const Weight *weight = *each;
    if (weight->permuted) write_permuted(weight, bytes + weight->offset);
    if (!weight->permuted)
      memcpy(bytes + weight->offset, weight->tensor->data, weight->tensor->bytes);
  }
  const Weight *first = stack->weights.items[0];
  data->unit = backend->recode_weights((WeightMatrix){
      (float *)bytes, stack->rows, (int64_t)(data->bytes / sizeof(float)) / stack->rows,
      stored_dim(first, first->tensor->rank - 1)});
  Status status = backend->methods->weight_write(backend, data->device, bytes, data->bytes);
  free(bytes);
  return status;
}

static Status store_weight(void *context, int index) {
  const Packer *p = context;
  const Weight *weight = p->all.items[index];
  Stack *stack = weight->stack;
  const Constant *data = &stack->data;
  if (p->backend->recode_weights && stack->rows && !stack->is_exposed && !data->host &&
      weight->tensor->dtype == F32)
    return weight->offset ? OK : store_recoded(p->backend, stack);
  size_t bytes = weight->repacking.tensor ? data->bytes : weight->tensor->bytes;
  if (!bytes) return OK;
  bool is_moved = weight->permuted || weight->repacking.tensor;
  char *permuted = is_moved ? calloc(bytes, 1) : NULL;
  if (is_moved && !permuted) return out_of_memory();
  if (weight->permuted) write_permuted(weight, permuted);
  if (weight->repacking.tensor) repack_weight(&weight->repacking, (uint8_t *)permuted);
  const void *source = permuted ? permuted : weight->tensor->data;
  if (data->host) memcpy((char *)data->host + weight->offset, source, bytes);
  Status status = p->backend->methods->weight_write(
      p->backend, (char *)data->device + weight->offset, source, bytes);
  free(permuted);
  return status;
}

void weights_init(Weights *weights, Arena *arena, const OnnxModel *model, Backend *backend) {
  Packer p = {.weights = weights, .arena = arena, .backend = backend};
  weights->by_value = NEW(arena, Weight *, model->values.count);
  p.decoders = NEW(arena, const OnnxNode *, model->values.count);
  follow_wishes(&p, &model->graph);
  FOR_EACH (value, model->values)
    if ((*value)->is_constant && !weights->by_value[(*value)->id])
      add_weight(&p, *value, &(Stack *){NULL});
  find_exposed(&p, &model->graph);
  FOR_EACH (each, weights->stored) {
    Constant *data = *each;
    if (data->bytes <= HOST_COPY_BYTES) data->host = NEW(arena, char, data->bytes);
    if (data->bytes)
      arena_check(arena, backend->methods->weight_create(backend, data->bytes, &data->device));
  }
  arena_check(arena, parallel_for(p.all.count, store_weight, &p));
}

void weights_deinit(Weights *weights, Backend *backend) {
  FOR_EACH (data, weights->stored)
    if ((*data)->device) backend->methods->weight_destroy(backend, (*data)->device, (*data)->bytes);
}

Node *weight_node(Graph *g, const Weights *weights, const OnnxValue *value) {
  const Weight *weight = weights->by_value[value->id];
  const OnnxTensor *tensor = weight->tensor;
  Constant *data = &weight->stack->data;
  if (weight->repacking.tensor) return repacked_node(g, &weight->repacking, data);
  Shape shape = {0};
  for (int i = 0; i < tensor->rank; i++) shape_push(g, &shape, sym_int(g, stored_dim(weight, i)));
  if (dtype_bits(tensor->dtype) < 8)
    return unpack_storage(g, ir_constant(g, U8, SHAPE(sym_int(g, (int64_t)data->bytes)), data),
                          tensor->dtype, shape);
  if (!weight->stack->rows) return ir_constant(g, dtype_carrier(tensor->dtype), shape, data);
  shape.dim[0] = sym_int(g, weight->stack->rows);
  Node *stack = ir_constant(g, dtype_carrier(tensor->dtype), shape, data);
  int64_t inverse[MAX_RANK];
  for (int i = 0; i < tensor->rank; i++) inverse[weight->perm[i]] = i;
  return ir_transpose(g, ir_part(g, stack, 0, weight->first_row, stored_dim(weight, 0)), inverse);
}
