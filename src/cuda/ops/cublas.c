// Large half-precision linear layers, which are bound by arithmetic, through cuBLASLt.
#include <cublasLt.h>
#include <pthread.h>

#include "base/library.h"
#include "cuda/kernel.h"
#include "cuda/launch.h"

enum { WORKSPACE_BYTES = 4 << 20, LEAST_ROWS = 1024, LEAST_WEIGHTS = 512 * 512 };
enum { WORD_ROWS, WORD_INPUT, WORD_WEIGHT, WORD_OUTPUT, WORD_WORKSPACE, WORD_BIAS };

// clang-format off
#define CUBLAS_FUNCTIONS(X) \
  X(cublasLtCreate) X(cublasLtGetStatusString) X(cublasLtMatmul) X(cublasLtMatmulAlgoGetHeuristic) \
  X(cublasLtMatmulDescInit_internal) X(cublasLtMatmulDescSetAttribute) X(cublasLtMatrixLayoutInit_internal) \
  X(cublasLtMatmulPreferenceInit_internal) X(cublasLtMatmulPreferenceSetAttribute)
// clang-format on

static struct { CUBLAS_FUNCTIONS(FUNCTION_POINTER) } cublas;

static Status cublas_status(cublasStatus_t result, const char *call) {
  return result ? fail(STATUS_PLATFORM, "%s: %s", call, cublas.cublasLtGetStatusString(result))
                : OK;
}
#define CUBLAS(name, ...) cublas_status(cublas.name(__VA_ARGS__), #name)

static Status create_handle(const Gpu *gpu, cublasLtHandle_t *out_handle) {
  static const char *const names[] = {CUBLAS_FUNCTIONS(FUNCTION_NAME)};
  void *library;
  TRY(cuda_library_open("libcublasLt.so.13", &library));
  if (!cublas.cublasLtMatmulPreferenceSetAttribute)
    TRY(library_bind(library, names, COUNT_OF(names), &cublas));
  TRY(gpu_enter(gpu));
  Status status = CUBLAS(cublasLtCreate, out_handle);
  gpu_leave();
  return status;
}

// One for each GPU, made when a plan first needs it.
static Status get_handle(const Gpu *gpu, cublasLtHandle_t *out_handle) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static cublasLtHandle_t handles[MAX_GPUS];
  pthread_mutex_lock(&lock);
  cublasLtHandle_t *handle = &handles[gpu->index % MAX_GPUS];
  Status status = *handle ? OK : create_handle(gpu, handle);
  *out_handle = *handle;
  pthread_mutex_unlock(&lock);
  return status;
}

typedef struct {
  cublasLtHandle_t handle;
  cudaDataType_t type;
  int64_t columns, depth;
  bool has_bias;
} Product;

#define SET_ATTRIBUTE(description, attribute, value)                                              \
  CUBLAS(cublasLtMatmulDescSetAttribute, description, CUBLASLT_MATMUL_DESC_##attribute, &(value), \
         sizeof(value))

// cuBLAS is column-major, so it computes the transpose: weight times input.
static Status launch_product(Launch *launch, const Step *step, uint64_t *words) {
  const Product *p = step->data;
  cublasLtMatmulDescOpaque_t matmul;
  cublasLtMatrixLayoutOpaque_t weight, input, output;
  cublasLtMatmulPreferenceOpaque_t preference;
  const cublasOperation_t transposed = CUBLAS_OP_T;
  const cublasLtEpilogue_t epilogue =
      p->has_bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  const uint64_t workspace = WORKSPACE_BYTES;
  const uint32_t reduction = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;  // partial sums stay float32
  TRY(CUBLAS(cublasLtMatmulDescInit_internal, &matmul, sizeof matmul, CUBLAS_COMPUTE_32F,
             CUDA_R_32F));
  TRY(SET_ATTRIBUTE(&matmul, TRANSA, transposed));
  TRY(SET_ATTRIBUTE(&matmul, EPILOGUE, epilogue));
  if (p->has_bias) TRY(SET_ATTRIBUTE(&matmul, BIAS_POINTER, words[WORD_BIAS]));
  TRY(CUBLAS(cublasLtMatrixLayoutInit_internal, &weight, sizeof weight, p->type, p->depth,
             p->columns, p->depth));
  TRY(CUBLAS(cublasLtMatrixLayoutInit_internal, &input, sizeof input, p->type, p->depth,
             words[WORD_ROWS], p->depth));
  TRY(CUBLAS(cublasLtMatrixLayoutInit_internal, &output, sizeof output, p->type, p->columns,
             words[WORD_ROWS], p->columns));
  TRY(CUBLAS(cublasLtMatmulPreferenceInit_internal, &preference, sizeof preference));
  TRY(CUBLAS(cublasLtMatmulPreferenceSetAttribute, &preference,
             CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace, sizeof workspace));
  TRY(CUBLAS(cublasLtMatmulPreferenceSetAttribute, &preference,
             CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reduction, sizeof reduction));
  cublasLtMatmulHeuristicResult_t choice;
  int found = 0;
  TRY(CUBLAS(cublasLtMatmulAlgoGetHeuristic, p->handle, &matmul, &weight, &input, &output, &output,
             &preference, 1, &choice, &found));
  if (!found) return fail(STATUS_PLATFORM, "cuBLASLt has no kernel for this product");
  const float one = 1, zero = 0;
  void *result = device_pointer(words[WORD_OUTPUT]);
  launch->after_kernel = false;
  return CUBLAS(cublasLtMatmul, p->handle, &matmul, &one, device_pointer(words[WORD_WEIGHT]),
                &weight, device_pointer(words[WORD_INPUT]), &input, &zero, result, &output, result,
                &output, &choice.algo, device_pointer(words[WORD_WORKSPACE]), workspace,
                launch->stream);
}

static Sym *row_count(Graph *g, const Node *node) {
  return shape_product(g, &node->shape, 0, ir_rank(node) - 1);
}

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target;
  const Shape *weight = &node->in[1]->shape;
  return dtype_is_half(node->dtype) && shape_is_static(weight) &&
         shape_count_now(weight) >= LEAST_WEIGHTS && weight->dim[0]->value % 8 == 0 &&
         weight->dim[1]->value % 8 == 0 &&
         !guard_less(g, row_count(g, node), sym_int(g, LEAST_ROWS));
}

static void build_product(Kernel *k) {
  Node *node = k->node;
  Scheduler *s = k->s;
  Product *product = NEW(k->g->arena, Product, 1);
  *product = (Product){NULL, node->dtype == F16 ? CUDA_R_16F : CUDA_R_16BF,
                       node->in[1]->shape.dim[0]->value, node->in[1]->shape.dim[1]->value,
                       node->count > 2};
  arena_check(k->g->arena, get_handle(k->target->gpu, &product->handle));
  Step *step = kernel_library_step(k, "cublaslt", launch_product, product);
  add_operand(s, step, number_operand(row_count(k->g, node)));
  add_operand(s, step, address_of(s, node->in[0]));
  add_operand(s, step, address_of(s, node->in[1]));
  add_operand(s, step, buffer_address(s, k->output));
  add_operand(s, step, buffer_address(s, scratch_buffer(s, sym_int(k->g, WORKSPACE_BYTES))));
  if (product->has_bias) add_operand(s, step, address_of(s, node->in[2]));
}

const KernelOp cublas_kernels[] = {
    {OP_LINEAR, accepts, build_product, .in_memory = 7},
    {0},
};
