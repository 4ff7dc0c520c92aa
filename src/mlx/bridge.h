// The C face of libmlx. The bridge is a library of its own, one for each build of MLX, so that the
// provider loads anywhere and links neither.
//
// All calls are made on the MLX thread (thread.h). One that can fail returns NULL, or MLX's
// message, which lasts until the next call. No exception crosses.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "ir/op.h"

#define MLX_PINNED_VERSION "0.32.5"
#define MLX_BRIDGE_SYMBOL "ort_mlx_bridge"

// In place of a CUDA GPU's number. MLX_AS_METAL is for tests: another stream of the CPU, which
// throws at what MLX refuses on Metal.
enum { MLX_CPU = -1, MLX_AS_METAL = -2, MLX_METAL = -3 };
enum { METAL_KERNEL_ARGUMENTS = 31 };

typedef struct MlxArray MlxArray;

typedef struct MlxInts {
  int count;
  int64_t items[MAX_RANK];
} MlxInts;

// What MLX has beside the IR's operations.
enum { MLX_CONTIGUOUS = OP_COUNT, MLX_FLOOR_DIVIDE, MLX_REMAINDER, MLX_STACK };

// Its fast paths, with their operands; and their `settings` and `number`.
enum {
  MLX_LAYER_NORM = 2 * OP_COUNT,  // x, scale?, shift?; which of those two are given, and epsilon
  MLX_RMS_NORM,                   // the same, with no shift
  MLX_ADDMM,                      // x [m, k], weight [n, k], bias [n]
  MLX_QUANTIZED_MATMUL,           // x, bytes, scales, offsets; the size of a group, and the bits
  // The last two for x [rows, 1, 1, k], by stacked weights, without a bias, and then with uint32
  // experts [rows, repeats]. The number says whether those ascend.
  MLX_GATHER_MM,
  MLX_GATHER_QMM,
  MLX_SDPA,  // query, key, value, mask?; whether it is causal, and the scale
  // Scalars, and arrays of one shape. Each step of `program` is an elementwise operation, its type,
  // its count of operands, and their places among the arrays and then the steps. A space follows
  // each number.
  MLX_PROGRAM,
  MLX_KERNEL,  // the inputs of `kernel`
};

// A Metal kernel of our own, with one output.
typedef struct MlxKernel {
  const char *name, *header, *body;  // the name stands for the other two
  const char *const *inputs;
  int groups, group_threads;
  // For MLX_AS_METAL. It gets the source as MLX completes it, and returns whether it could run it.
  bool (*emulate)(const char *source, void *const *buffers, const size_t *bytes, int groups,
                  int group_threads);
} MlxKernel;

// An operation with concrete sizes. ops.cpp shows which fields each one reads.
typedef struct MlxCall {
  int op;
  int device;
  int count;
  MlxArray *const *in;
  DType dtype;  // the result is cast to it, unless it is DTYPE_NONE
  MlxInts shape, axes, low, high, steps, dilations;
  int64_t axis, combine, groups;
  bool reverse, exclusive;
  int settings[2];
  float number;
  const char *program;
  const MlxKernel *kernel;
} MlxCall;

typedef struct MlxType {
  DType dtype;
  size_t bytes;  // if it were dense
} MlxType;

typedef struct MlxMemory {
  size_t active, peak, cached;
} MlxMemory;

typedef struct MlxGpu {
  const char *name, *kernels_path;  // they last
  size_t most_wired_bytes;
} MlxGpu;

typedef struct MlxBridge {
  // Checks that the loaded libmlx is the pinned version, and the right build.
  const char *(*verify)(void);
  const char *(*start)(size_t cache_limit);

  // Metal only. Any thread may call these two, one at a time.
  const char *(*open_metal)(MlxGpu *out_gpu);
  const char *(*wire)(size_t limit);
  // Starts to write a GPU trace, or with NULL ends it. It does nothing without Metal.
  const char *(*capture)(const char *path);

  // Not for CUDA. Memory of MLX's own for the back end, which `wrap` knows again.
  const char *(*allocate)(size_t bytes, void **out_data);
  void (*deallocate)(void *data);

  // The back end's memory as an array, without a copy. While the handle lives, MLX leaves it
  // intact.
  const char *(*wrap)(void *data, DType dtype, const MlxInts *shape, MlxArray **out_array);
  // A copy of a few host elements.
  const char *(*literal)(const void *data, DType dtype, const MlxInts *shape, MlxArray **out_array);
  const char *(*apply)(const MlxCall *call, MlxArray **out_array);
  const char *(*alias)(MlxArray *array, MlxArray **out_array);
  void (*release)(MlxArray *array);  // accepts NULL
  MlxType (*describe)(MlxArray *array);

  const char *(*evaluate)(MlxArray *const *arrays, int count, bool tf32);
  const char *(*synchronize)(int device);  // until what was evaluated has let go of its operands
  const char *(*read_int64)(MlxArray *scalar, int64_t *out_value);
  void *(*data)(MlxArray *contiguous);  // once evaluated: in the back end's memory

  MlxMemory (*memory)(void);
  void (*clear_cache)(void);
} MlxBridge;

#ifdef __cplusplus
}
#endif
