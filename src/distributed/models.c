#include "distributed/models.h"

#include "distributed/exchange.h"

static Status join(int64_t ranks, Standing *out_standing) {
  Group *group;
  TRY(group_of_model(ranks, &group));
  *out_standing =
      (Standing){group->members.rank, group->members.size, group->engine == ENGINE_NCCL};
  return OK;
}

static Status exchange_in_world(int64_t ranks, const Exchange *e) {
  Group *group;
  TRY(group_of_model(ranks, &group));
  return exchange(group, e);
}

const Communicator world_communicator = {join, exchange_in_world};

Status check_ranks(const OnnxGraph *graph) {
  FOR_EACH (node, graph->nodes) {
    FOR_EACH (attr, node->attrs)
      if (attr->graph) TRY(check_ranks(attr->graph));
    const OnnxAttr *size = node_is_collective(node) ? onnx_attr(node, "group_size") : NULL;
    if (size && size->type == ATTR_INT)
      TRY(annotate(group_check_model(size->ints[0]), "%s", node->label));
  }
  return OK;
}
