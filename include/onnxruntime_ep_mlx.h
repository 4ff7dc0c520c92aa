// What the MLX execution provider offers beside ONNX Runtime's plugin interface.
// Any thread may call these, also before the library is registered.
#ifndef ONNXRUNTIME_EP_MLX_H
#define ONNXRUNTIME_EP_MLX_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ORT_MLX_API __attribute__((visibility("default")))

ORT_MLX_API const char *ort_mlx_version(void);

// Each field is a string that ends with a zero.
typedef struct OrtMlxStatus {
  char policy[8];   // "auto", "gpu", "cpu" or "off"
  char backend[8];  // "cuda" or "cpu"
  char device_name[128];
  char warning[1024];  // empty when all is well
  int32_t gpu_active;
} OrtMlxStatus;

// Where a session would run. `device` is as the option of that name; NULL takes the environment's.
// Returns 0; or -1 if an option is bad, and then only `warning` is set.
ORT_MLX_API int ort_mlx_status(const char *device, OrtMlxStatus *out_status);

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
