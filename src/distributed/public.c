// The functions of onnxruntime_ep_mlx_distributed.h.
#include <stdio.h>

#include "distributed/exchange.h"
#include "distributed/watchdog.h"

static _Thread_local char last_error[1024];

static int report(Status status) {
  if (!status) return 0;
  snprintf(last_error, sizeof last_error, "%s", status->message);
  status_free(status);
  return -1;
}

const char *ort_mlx_distributed_error(void) { return last_error; }

int ort_mlx_distributed_is_available(const char *backend) {
  Engine engine;
  return !report(engine_parse(backend, &engine)) && group_engine_is_available(engine);
}

int ort_mlx_distributed_set_timeout(double seconds) { return report(watchdog_set_limit(seconds)); }

int ort_mlx_distributed_init(const char *backend, int strict, OrtMlxGroup **out_group) {
  Engine engine;
  *out_group = NULL;
  Status status = engine_parse(backend, &engine);
  return report(status ? status : group_join(engine, strict, out_group));
}

int32_t ort_mlx_group_rank(const OrtMlxGroup *group) { return group->members.rank; }

int32_t ort_mlx_group_size(const OrtMlxGroup *group) { return group->members.size; }

int ort_mlx_group_split(OrtMlxGroup *group, int32_t color, int32_t key, OrtMlxGroup **out_group) {
  return report(group_split(group, color, key, out_group));
}

void ort_mlx_group_release(OrtMlxGroup *group) { group_release(group); }

#define COLLECTIVE(name, operation)                                                     \
  int name(OrtMlxGroup *group, int32_t dtype, size_t count, const void *x, void *out) { \
    return report(exchange(group, &(Exchange){operation, dtype, count, 0, x, out}));    \
  }
COLLECTIVE(ort_mlx_all_sum, ALL_SUM)
COLLECTIVE(ort_mlx_all_max, ALL_MAX)
COLLECTIVE(ort_mlx_all_min, ALL_MIN)
COLLECTIVE(ort_mlx_all_gather, ALL_GATHER)
COLLECTIVE(ort_mlx_sum_scatter, SUM_SCATTER)

int ort_mlx_send(OrtMlxGroup *group, int32_t dtype, size_t count, const void *x, int32_t to) {
  return report(exchange(group, &(Exchange){SEND, dtype, count, to, x, NULL}));
}

int ort_mlx_recv(OrtMlxGroup *group, int32_t dtype, size_t count, void *out, int32_t source) {
  return report(exchange(group, &(Exchange){RECEIVE, dtype, count, source, NULL, out}));
}
