#include "ep/provider.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/trace_file.h"
#include "ep/claim.h"
#include "ep/compute.h"
#include "ep/device_tensors.h"
#include "ep/profiler.h"
#include "ep/selection.h"
#include "host/backend.h"

typedef struct {
  OrtEp base;
  char *name;
  Options options;
  OrtSessionOptions *session;  // a copy
  Logger logger;
  Timeline timeline;
  TraceFile *trace;  // or NULL
  Gpu *gpu;
  bool defers_to_cpu;  // it takes only what ONNX Runtime's CPU provider cannot run
  Backend *backend;    // made when the first group is compiled
  bool has_device_tensors;
  Runs runs;
} Provider;

static const char *get_name(const OrtEp *ep) { return ((const Provider *)ep)->name; }

static OrtStatus *get_capability(OrtEp *ep, const OrtGraph *graph, OrtEpGraphSupportInfo *support) {
  Provider *p = (Provider *)ep;
  return to_ort(claim_graph(&(Claimant){&p->options, p->logger, p->gpu, p->defers_to_cpu,
                                        p->has_device_tensors, &p->timeline, p->session},
                            graph, support));
}

static void release_infos(OrtEp *ep, OrtNodeComputeInfo **infos, size_t count) {
  (void)ep;
  for (size_t i = 0; i < count; i++) compute_destroy(infos[i]);
}

static Status ensure_backend(Provider *p) {
  if (p->backend) return OK;
  TRY(p->gpu ? gpu_kind.backend_create(p->gpu, &p->options, p->logger, &p->backend)
             : host_backend_create(&p->options, p->logger, &p->backend));
  p->backend->timeline = &p->timeline;
  p->runs.process = getpid();
  return OK;
}

static OrtStatus *compile(OrtEp *ep, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **out_infos, OrtNode **context_nodes) {
  (void)context_nodes;
  Provider *provider = (Provider *)ep;
  Status status = ensure_backend(provider);
  size_t made = 0;
  while (!status && made < count &&
         !(status = compute_create(graphs[made], fused[made], provider->backend, &provider->runs,
                                   &out_infos[made])))
    made++;
  while (status && made) {
    compute_destroy(out_infos[--made]);
    out_infos[made] = NULL;
  }
  return to_ort(status);
}

static OrtStatus *on_run_start(OrtEp *ep, const OrtRunOptions *options) {
  return to_ort(run_begin(&((Provider *)ep)->runs, options));
}

static OrtStatus *on_run_end(OrtEp *ep, const OrtRunOptions *options, bool sync_stream) {
  (void)sync_stream;
  Provider *p = (Provider *)ep;
  run_end(&p->runs, options);
  int percent;
  if (p->gpu && timeline_is_on(&p->timeline) && gpu_kind.utilization &&
      gpu_kind.utilization(p->gpu, &percent))
    timeline_count(&p->timeline, "mlx.gpu_util_pct", percent);
  return NULL;
}

static bool entry_is_on(const OrtKeyValuePairs *pairs, const char *key) {
  const char *value = ort->GetKeyValue(pairs, key);
  return value && !strcmp(value, "1");
}

static Status read_options(Provider *provider, const OrtKeyValuePairs *pairs) {
  if (entry_is_on(pairs, "ep.context_enable"))
    return fail(STATUS_INVALID,
                "ep.context_enable is set, but this provider writes no compiled models");
  const char *const *keys, *const *values;
  size_t count;
  ort->GetKeyValuePairs(pairs, &keys, &values, &count);
  OptionEntry *entries = calloc(count + 1, sizeof *entries);
  if (!entries) return out_of_memory();
  for (size_t i = 0; i < count; i++) entries[i] = (OptionEntry){keys[i], values[i]};
  Status status = options_parse(provider->name, entries, count, &provider->options);
  free(entries);
  return status;
}

static Status choose_device(Provider *provider, bool may_defer) {
  Selection selection = select_device(&provider->options);
  provider->gpu = selection.gpu;
  if (!selection.trouble) return OK;
  if (provider->options.device == DEVICE_GPU || selection.trouble->code == STATUS_INVALID)
    return annotate(selection.trouble, "no GPU can be used");
  provider->defers_to_cpu = may_defer;
  if (selection.has_gpu)
    log_message(&provider->logger, LOG_WARNING,
                "the GPU is not used: %s. device=off stays on the CPU quietly.",
                selection.trouble->message);
  status_free(selection.trouble);
  return OK;
}

static Status start_tracing(Provider *provider) {
  const Options *options = &provider->options;
  if (*options->gpu_capture && !provider->gpu)
    log_message(&provider->logger, LOG_WARNING, "option gpu_capture is ignored: it needs a GPU");
  if (!*options->trace) return OK;
  TRY(annotate(trace_file_open(options->trace, &provider->trace), "option trace"));
  provider->timeline.listeners++;
  provider->timeline.kernel_listeners += options->trace_fine;
  return OK;
}

static OrtStatus *create_profiler(OrtEp *ep, OrtEpProfilerImpl **out_profiler) {
  return to_ort(profiler_create(&((Provider *)ep)->timeline, out_profiler));
}

// ONNX Runtime asks where tensors live when the library is registered.
static Status match_registration(const Provider *provider, int tensor_device) {
  bool device_tensors = tensor_device != NO_DEVICE_TENSORS;
  if (provider->options.device_tensors_is_given &&
      provider->options.device_tensors != device_tensors)
    return fail(STATUS_INVALID,
                "device_tensors is %d, but the library was registered with %d: set "
                "ONNXRUNTIME_EP_MLX_DEVICE_TENSORS before registering it",
                !device_tensors, device_tensors);
  if (device_tensors && provider->options.device != DEVICE_OFF && !has_device_memory(provider->gpu))
    return fail(STATUS_INVALID,
                "device tensors were registered for another device: set "
                "ONNXRUNTIME_EP_MLX_DEVICE before registering the library");
  if (device_tensors && provider->gpu && provider->gpu->index % MAX_GPUS != tensor_device)
    return fail(STATUS_INVALID,
                "device_id is %d, but ONNX Runtime would keep the tensors on GPU %d: append the "
                "provider for the device of that id",
                provider->gpu->index, tensor_device);
  return OK;
}

static Status configure(Provider *provider, const OrtSessionOptions *session) {
  OrtKeyValuePairs *pairs;
  TRY(ORT(CloneSessionOptions, session, &provider->session));
  TRY(ORT(GetSessionOptionsConfigEntries, session, &pairs));
  Status status = read_options(provider, pairs);
  if (!status)
    status = choose_device(provider, !entry_is_on(pairs, "session.disable_cpu_ep_fallback"));
  if (!status) status = start_tracing(provider);
  ort->ReleaseKeyValuePairs(pairs);
  return status;
}

Status provider_create(const char *name, int tensor_device, const OrtSessionOptions *session,
                       const OrtLogger *logger, OrtEp **out_ep) {
  Provider *provider = malloc(sizeof *provider);
  if (!provider) return out_of_memory();
  *provider = (Provider){.base = {.ort_version_supported = ORT_API_VERSION,
                                  .GetName = get_name,
                                  .GetCapability = get_capability,
                                  .Compile = compile,
                                  .OnRunStart = on_run_start,
                                  .OnRunEnd = on_run_end,
                                  .CreateProfiler = create_profiler,
                                  .ReleaseNodeComputeInfos = release_infos},
                         .name = strdup(name),
                         .timeline = TIMELINE_INITIALIZER,
                         .has_device_tensors = tensor_device != NO_DEVICE_TENSORS,
                         .runs = RUNS_INITIALIZER,
                         .logger = logger_from_ort(logger)};
  Status status = provider->name ? configure(provider, session) : out_of_memory();
  if (!status) status = match_registration(provider, tensor_device);
  if (status) provider_destroy(&provider->base);
  *out_ep = status ? NULL : &provider->base;
  return status;
}

void provider_destroy(OrtEp *ep) {
  Provider *provider = (Provider *)ep;
  if (provider->backend) provider->backend->methods->destroy(provider->backend);
  if (provider->trace) trace_file_close(provider->trace, &provider->timeline);
  timeline_deinit(&provider->timeline);
  runs_deinit(&provider->runs);
  ort->ReleaseSessionOptions(provider->session);
  free(provider->name);
  free(provider);
}
