// What the MLX execution provider offers beside ONNX Runtime's plugin interface.
// Any thread may call these, also before the library is registered.
#ifndef ONNXRUNTIME_EP_MLX_H
#define ONNXRUNTIME_EP_MLX_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ORT_MLX_API __attribute__((visibility("default")))

ORT_MLX_API const char *ort_mlx_version(void);

// Each field is a string that ends with a zero.
typedef struct OrtMlxStatus {
  char policy[8];   // "auto", "gpu", "cpu" or "off"
  char backend[8];  // "cuda", "metal" or "cpu"
  char device_name[128];
  char warning[1024];  // empty when all is well
  int32_t gpu_active;
} OrtMlxStatus;

// Where a session would run. `device` is as the option of that name; NULL takes the environment's.
// The first call for a GPU runs a kernel on it.
// Returns 0; or -1 if an option is bad, and then only `warning` is set.
ORT_MLX_API int ort_mlx_status(const char *device, OrtMlxStatus *out_status);

// The same, for a session with `count` provider options.
ORT_MLX_API int ort_mlx_status_with(const char *const *names, const char *const *values,
                                    size_t count, OrtMlxStatus *out_status);

// ---- What became of a model

typedef struct OrtMlxDeclined {
  const char *node, *op, *reason;
} OrtMlxDeclined;

typedef struct OrtMlxKernel {
  const char *name;
  const char *origin;  // the node at which it ends
} OrtMlxKernel;

// Nodes are those of the main graph, after ONNX Runtime's own rewrites.
typedef struct OrtMlxExplanation {
  int64_t partitions, claimed;
  const OrtMlxDeclined *declined;
  size_t declined_count;
  const OrtMlxKernel *kernels;  // on a GPU, in the order of their launches
  size_t kernel_count;
  int32_t is_incomplete;  // memory ran out
} OrtMlxExplanation;

// Create one session between these two calls, and run it once if you want its kernels, all on one
// thread. The explanation fills in as you do so, and lasts until the end. They do not nest.
ORT_MLX_API const OrtMlxExplanation *ort_mlx_explain_begin(void);
ORT_MLX_API void ort_mlx_explain_end(void);

// A row of the table of operators. An operator may have several, for different versions.
typedef struct OrtMlxOperator {
  const char *domain, *name;
  int32_t first_version, last_version;
} OrtMlxOperator;

// Returns 0; or -1 if `index` is past the last row.
ORT_MLX_API int ort_mlx_operator(size_t index, OrtMlxOperator *out_operator);

// ---- The platform

// Whether there is a GPU of that kind, and all that is needed to use it.
ORT_MLX_API int ort_mlx_cuda_is_available(void);
ORT_MLX_API int ort_mlx_metal_is_available(void);
ORT_MLX_API const char *ort_mlx_metallib_path(void);  // NULL without Metal

// Returns the old limit. Only Metal wires memory; elsewhere the number is just kept.
ORT_MLX_API uint64_t ort_mlx_set_wired_limit(uint64_t bytes);

// In bytes, ours and MLX's together, over all sessions of the process.
typedef struct OrtMlxMemory {
  uint64_t active;
  uint64_t peak;    // the sum of our peak and MLX's, which need not have coincided
  uint64_t cached;  // freed, and kept for reuse
} OrtMlxMemory;

ORT_MLX_API void ort_mlx_memory_stats(OrtMlxMemory *out_memory);
// Gives cached memory back to the system. Returns 0; or -1 if MLX cannot be called, as
// in the child of a fork.
ORT_MLX_API int ort_mlx_clear_cache(void);

// Over all sessions of the process.
typedef struct OrtMlxCounters {
  int64_t lowerings;         // segments traced and compiled
  int64_t replays;           // launches of a recorded CUDA graph
  int64_t kernels_compiled;  // by NVRTC, as they were not in the cache
  int64_t pinned_bytes;      // held now
  int64_t device_bytes;      // held now, apart from MLX's own
} OrtMlxCounters;

ORT_MLX_API void ort_mlx_counters(OrtMlxCounters *out_counters);

#ifdef __cplusplus
}
#endif

#endif
