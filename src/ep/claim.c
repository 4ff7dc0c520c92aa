#include "ep/claim.h"

#include <string.h>

#include "base/explanation.h"
#include "base/map.h"
#include "ep/added_initializers.h"
#include "ep/import.h"
#include "ep/selection.h"
#include "onnx/partition.h"
#include "onnx/registry.h"

// The first ONNX Runtime that passes a fused node the values which only bodies use.
enum { PASSES_CAPTURES = 27 };

static const char has_provider[] = "it has a provider already";

typedef struct {
  Arena arena;
  const Claimant *claimant;
  const OrtGraph *source;
  OrtEpGraphSupportInfo *support;
  const OnnxModel *model;
  const OrtNode **nodes;
  const char **reasons;  // by node, as are the groups
  int *groups;
} Claim;

static const char *reason_to_decline_all(const Claim *c) {
  if (c->claimant->options->device == DEVICE_OFF) return "device is off";
  if (c->claimant->defers_to_cpu && !cpu_provider_lacks(&c->model->graph))
    return "no GPU works, and ONNX Runtime's CPU provider is faster than MLX's CPU (device=cpu)";
  return NULL;
}

static void find_reasons(Claim *c) {
  const char *for_all = reason_to_decline_all(c);
  for (int i = 0; i < c->model->graph.nodes.count; i++) {
    const char *owner = NULL;
    arena_check(&c->arena, ORT(Node_GetEpName, c->nodes[i], &owner));
    c->reasons[i] = owner && *owner ? has_provider
                    : for_all       ? for_all
                              : onnx_decline_reason(&c->arena, &c->model->graph.nodes.items[i]);
  }
}

static void decline_readers_of_added(Claim *c) {
  if (c->claimant->options->added_initializers == ADDED_AS_MODEL) return;
  const OnnxValue **added = find_added_initializers(&c->arena, c->claimant->session, c->model);
  int declined = 0;
  for (int i = 0; i < c->model->graph.nodes.count; i++) {
    if (c->reasons[i] || !added[i]) continue;
    c->reasons[i] = arena_format(
        &c->arena,
        "ONNX Runtime does not show a plugin the value that was added for initializer '%s'",
        added[i]->name);
    declined++;
  }
  if (declined)
    log_message(
        &c->claimant->logger, LOG_WARNING,
        "%d nodes are declined, as a plugin cannot see the initializers that were added to the "
        "session. If those equal the model's own, set the option added_initializers=model.",
        declined);
}

static void **use_in_group(Claim *c, Map *uses, int node, const OnnxValue *value) {
  const int key[] = {c->groups[node], value->id};
  return map_slot(&c->arena, uses, key, sizeof key);
}

// Declines each node that captures a value which no node of its group names.
static bool decline_lone_captures(Claim *c) {
  const OnnxGraph *graph = &c->model->graph;
  Map uses = {0};
  for (int i = 0; i < graph->nodes.count; i++) {
    FOR_EACH (value, graph->nodes.items[i].inputs)
      if (*value) *use_in_group(c, &uses, i, *value) = *value;
    FOR_EACH (value, graph->nodes.items[i].outputs)
      if (*value) *use_in_group(c, &uses, i, *value) = *value;
  }
  bool changed = false;
  for (int i = 0; i < graph->nodes.count; i++)
    FOR_EACH (value, graph->nodes.items[i].captures) {
      if (c->reasons[i] || *use_in_group(c, &uses, i, *value)) continue;
      c->reasons[i] = arena_format(&c->arena, "only bodies use '%s', which needs ONNX Runtime 1.%d",
                                   (*value)->name, PASSES_CAPTURES);
      changed = true;
    }
  return changed;
}

// Returns how many nodes the groups hold.
static int hand_over(Claim *c, int count) {
  VEC(const OrtNode *) *members = arena_alloc(&c->arena, count, sizeof *members);
  for (int i = 0; i < c->model->graph.nodes.count; i++)
    if (c->groups[i] >= 0) VEC_PUSH(&c->arena, members[c->groups[i]], c->nodes[i]);
  const OrtNodeFusionOptions fusion = {ORT_API_VERSION, .drop_constant_initializers = true};
  int claimed = 0;
  for (int i = 0; i < count; claimed += members[i++].count)
    arena_check(&c->arena, from_ort(ort_ep->EpGraphSupportInfo_AddNodesToFuse(
                               c->support, members[i].items, members[i].count, &fusion)));
  return claimed;
}

// The log gets one line for each operator and reason.
static void report_declined(Claim *c) {
  LogLevel level = c->claimant->options->claim_debug ? LOG_WARNING : LOG_INFO;
  Map seen = {0};
  explain_new_offer();
  for (int i = 0; i < c->model->graph.nodes.count; i++) {
    const OnnxNode *node = &c->model->graph.nodes.items[i];
    const char *reason = c->reasons[i];
    if (!reason || reason == has_provider) continue;
    explain_declined(node->name, node->op, reason);
    const char *kind = arena_format(&c->arena, "%s %s", node->op, reason);
    void **logged = map_slot(&c->arena, &seen, kind, strlen(kind));
    if (!*logged) log_message(&c->claimant->logger, level, "declined %s: %s", node->label, reason);
    *logged = (void *)node;
  }
}

static void claim_nodes(void *context) {
  Claim *c = context;
  const Claimant *claimant = c->claimant;
  c->model = import_model(&c->arena, c->source, NULL, &c->nodes);
  int total = c->model->graph.nodes.count, count;
  c->reasons = NEW(&c->arena, const char *, total);
  c->groups = NEW(&c->arena, int, total);
  find_reasons(c);
  decline_readers_of_added(c);
  OperandHome home = !claimant->has_device_tensors      ? OPERANDS_ON_HOST
                     : claimant->gpu && gpu_kind.memory ? OPERANDS_OUT_OF_REACH
                                                        : OPERANDS_ON_SHARED_DEVICE;
  do count = onnx_partition(&c->arena, c->model, home, c->reasons, c->groups);
  while (ort_version < PASSES_CAPTURES && decline_lone_captures(c));
  int claimed = hand_over(c, count);
  report_declined(c);
  timeline_add(claimant->timeline,
               (Event){EVENT_INSTANT, "mlx", "mlx.getcapability", timeline_now(),
                       .args = {{"claimed", .number = claimed},
                                {"total", .number = total},
                                {"unclaimed", .number = total - claimed},
                                {"fused_subgraphs", .number = count}}});
  timeline_count(claimant->timeline, "mlx.claimed_nodes", claimed);
  timeline_count(claimant->timeline, "mlx.unclaimed_nodes", total - claimed);
  log_message(&claimant->logger, claimant->options->verbose ? LOG_WARNING : LOG_INFO,
              "claimed %d of %d nodes in %d partitions, on %s", claimed, total, count,
              claimant->gpu ? claimant->gpu->name : "MLX's CPU");
}

Status claim_graph(const Claimant *claimant, const OrtGraph *graph,
                   OrtEpGraphSupportInfo *support) {
  const OrtNode *parent = NULL;
  TRY(ORT(Graph_GetParentNode, graph, &parent));
  // Bodies are offered first. We run them with the node that owns them, or not at all.
  if (parent || (claimant->options->device == DEVICE_OFF && !explain_is_open())) return OK;
  Claim job = {.claimant = claimant, .source = graph, .support = support};
  Status status = arena_try(&job.arena, claim_nodes, &job);
  arena_deinit(&job.arena);
  return status;
}
