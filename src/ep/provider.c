#include "ep/provider.h"

#include <stdlib.h>
#include <string.h>

#include "base/map.h"
#include "ep/compute.h"
#include "ep/import.h"
#include "ep/selection.h"
#include "mlx/backend.h"
#include "onnx/partition.h"
#include "onnx/registry.h"

typedef struct {
  OrtEp base;
  char *name;
  Options options;
  Logger logger;
  Gpu *gpu;
  bool defers_to_cpu;  // it takes only what ONNX Runtime's CPU provider cannot run
  Backend *backend;    // made when the first group is compiled
} Provider;

static const char *get_name(const OrtEp *ep) { return ((const Provider *)ep)->name; }

typedef struct {
  Arena arena;
  const Provider *provider;
  const OrtGraph *graph;
  OrtEpGraphSupportInfo *support;
} Claim;

// One line for each operator and reason.
static void log_declined(Claim *c, const OnnxGraph *graph, const char *const *reasons) {
  const Provider *provider = c->provider;
  Map seen = {0};
  for (int i = 0; i < graph->nodes.count; i++) {
    const OnnxNode *node = &graph->nodes.items[i];
    if (!reasons[i]) continue;
    const char *kind = arena_format(&c->arena, "%s %s", node->op, reasons[i]);
    void **logged = map_slot(&c->arena, &seen, kind, strlen(kind));
    if (!*logged)
      log_message(&provider->logger, provider->options.claim_debug ? LOG_WARNING : LOG_INFO,
                  "declined %s: %s", node->label, reasons[i]);
    *logged = (void *)node;
  }
}

static void claim_nodes(void *context) {
  Claim *c = context;
  Arena *arena = &c->arena;
  const OrtNode **nodes;
  const OnnxModel *model = import_model(arena, c->graph, NULL, &nodes);
  const OnnxGraph *graph = &model->graph;
  if (c->provider->defers_to_cpu && !cpu_provider_lacks(graph)) return;
  const char **reasons = NEW(arena, const char *, graph->nodes.count);
  for (int i = 0; i < graph->nodes.count; i++) {
    const char *owner = NULL;
    arena_check(arena, ORT(Node_GetEpName, nodes[i], &owner));
    reasons[i] = owner && *owner ? "it has a provider already"
                                 : onnx_decline_reason(arena, &graph->nodes.items[i]);
  }
  int *groups = NEW(arena, int, graph->nodes.count),
      count = onnx_partition(arena, model, reasons, groups), claimed = 0;
  VEC(const OrtNode *) *members = arena_alloc(arena, count, sizeof *members);
  for (int i = 0; i < graph->nodes.count; i++)
    if (groups[i] >= 0) VEC_PUSH(arena, members[groups[i]], nodes[i]);
  const OrtNodeFusionOptions fusion = {ORT_API_VERSION, .drop_constant_initializers = true};
  for (int i = 0; i < count; claimed += members[i++].count)
    arena_check(arena, from_ort(ort_ep->EpGraphSupportInfo_AddNodesToFuse(
                           c->support, members[i].items, members[i].count, &fusion)));
  log_declined(c, graph, reasons);
  log_message(&c->provider->logger, c->provider->options.verbose ? LOG_WARNING : LOG_INFO,
              "claimed %d of %d nodes in %d partitions, on %s", claimed, graph->nodes.count, count,
              c->provider->gpu ? c->provider->gpu->name : "MLX's CPU");
}

static OrtStatus *get_capability(OrtEp *ep, const OrtGraph *graph, OrtEpGraphSupportInfo *support) {
  Claim job = {.provider = (Provider *)ep, .graph = graph, .support = support};
  const OrtNode *parent = NULL;
  Status status = ORT(Graph_GetParentNode, graph, &parent);
  // Bodies are offered first. We run them with the node that owns them, or not at all.
  if (!status && !parent && job.provider->options.device != DEVICE_OFF)
    status = arena_try(&job.arena, claim_nodes, &job);
  arena_deinit(&job.arena);
  return to_ort(status);
}

static void release_infos(OrtEp *ep, OrtNodeComputeInfo **infos, size_t count) {
  (void)ep;
  for (size_t i = 0; i < count; i++) compute_destroy(infos[i]);
}

static Status ensure_backend(Provider *p) {
  if (p->backend) return OK;
  return p->gpu ? cuda_backend_create(p->gpu, &p->options, p->logger, &p->backend)
                : mlx_backend_create(&p->options, p->logger, &p->backend);
}

static OrtStatus *compile(OrtEp *ep, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **out_infos, OrtNode **context_nodes) {
  (void)context_nodes;
  Provider *provider = (Provider *)ep;
  Status status = ensure_backend(provider);
  size_t made = 0;
  while (!status && made < count &&
         !(status = compute_create(graphs[made], fused[made], provider->backend, &out_infos[made])))
    made++;
  while (status && made) {
    compute_destroy(out_infos[--made]);
    out_infos[made] = NULL;
  }
  return to_ort(status);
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
  if (selection.has_driver)
    log_message(&provider->logger, LOG_WARNING,
                "the GPU is not used: %s. device=off stays on the CPU quietly.",
                selection.trouble->message);
  status_free(selection.trouble);
  return OK;
}

static Status configure(Provider *provider, const OrtSessionOptions *session) {
  OrtKeyValuePairs *pairs;
  TRY(ORT(GetSessionOptionsConfigEntries, session, &pairs));
  Status status = read_options(provider, pairs);
  if (!status)
    status = choose_device(provider, !entry_is_on(pairs, "session.disable_cpu_ep_fallback"));
  ort->ReleaseKeyValuePairs(pairs);
  return status;
}

Status provider_create(const char *name, const OrtSessionOptions *session, const OrtLogger *logger,
                       OrtEp **out_ep) {
  Provider *provider = malloc(sizeof *provider);
  if (!provider) return out_of_memory();
  *provider = (Provider){.base = {.ort_version_supported = ORT_API_VERSION,
                                  .GetName = get_name,
                                  .GetCapability = get_capability,
                                  .Compile = compile,
                                  .ReleaseNodeComputeInfos = release_infos},
                         .name = strdup(name),
                         .logger = logger_from_ort(logger)};
  Status status = provider->name ? configure(provider, session) : out_of_memory();
  if (status) provider_destroy(&provider->base);
  *out_ep = status ? NULL : &provider->base;
  return status;
}

void provider_destroy(OrtEp *ep) {
  Provider *provider = (Provider *)ep;
  if (provider->backend) provider->backend->methods->destroy(provider->backend);
  free(provider->name);
  free(provider);
}
