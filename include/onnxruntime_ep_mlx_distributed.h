// Groups of processes, and collective operations on host memory. With NCCL a buffer may also be in
// a GPU's memory, once the work that writes it has finished. See docs/distributed.md.
//
// Any thread may call these; calls take turns. One that returns an int gives 0; or -1, and then
// ort_mlx_distributed_error says why.
#ifndef ONNXRUNTIME_EP_MLX_DISTRIBUTED_H
#define ONNXRUNTIME_EP_MLX_DISTRIBUTED_H

#include "onnxruntime_ep_mlx.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct OrtMlxGroup OrtMlxGroup;

// The cause of this thread's last failure.
ORT_MLX_API const char *ort_mlx_distributed_error(void);

// 1 if the back end can be used here, else 0: "ring", "mpi", "nccl", "jaccl" or "any".
ORT_MLX_API int ort_mlx_distributed_is_available(const char *backend);

// How long to wait for other ranks: above 0, or INFINITY. It takes the place of
// ONNXRUNTIME_EP_MLX_DISTRIBUTED_TIMEOUT, whose default is 300.
ORT_MLX_API int ort_mlx_distributed_set_timeout(double seconds);

// Joins the world group, once; models use that group too. If nothing started this process as a
// rank, `strict` fails, and otherwise the group has this process alone.
ORT_MLX_API int ort_mlx_distributed_init(const char *backend, int strict, OrtMlxGroup **out_group);

ORT_MLX_API int32_t ort_mlx_group_rank(const OrtMlxGroup *group);
ORT_MLX_API int32_t ort_mlx_group_size(const OrtMlxGroup *group);

// Ranks of one `color` form a group, ordered by `key`. A negative key stands for the rank.
ORT_MLX_API int ort_mlx_group_split(OrtMlxGroup *group, int32_t color, int32_t key,
                                    OrtMlxGroup **out_group);
// Frees a group that came from a split. It accepts the world group and NULL, and leaves them be.
ORT_MLX_API void ort_mlx_group_release(OrtMlxGroup *group);

// `dtype` is an ONNX type number, and `count` the number of elements in `x`. `out` holds as many,
// and for these three it may be `x`.
ORT_MLX_API int ort_mlx_all_sum(OrtMlxGroup *group, int32_t dtype, size_t count, const void *x,
                                void *out);
ORT_MLX_API int ort_mlx_all_max(OrtMlxGroup *group, int32_t dtype, size_t count, const void *x,
                                void *out);
ORT_MLX_API int ort_mlx_all_min(OrtMlxGroup *group, int32_t dtype, size_t count, const void *x,
                                void *out);
// `out` holds count * size elements: each rank's in turn.
ORT_MLX_API int ort_mlx_all_gather(OrtMlxGroup *group, int32_t dtype, size_t count, const void *x,
                                   void *out);
// `out` holds count / size elements: this rank's share of the sum.
ORT_MLX_API int ort_mlx_sum_scatter(OrtMlxGroup *group, int32_t dtype, size_t count, const void *x,
                                    void *out);

// A send may wait until its receiver calls.
ORT_MLX_API int ort_mlx_send(OrtMlxGroup *group, int32_t dtype, size_t count, const void *x,
                             int32_t to);
ORT_MLX_API int ort_mlx_recv(OrtMlxGroup *group, int32_t dtype, size_t count, void *out,
                             int32_t source);

#ifdef __cplusplus
}
#endif

#endif
