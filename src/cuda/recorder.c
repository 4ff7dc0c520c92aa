#include "cuda/recorder.h"

void frontier_join(Frontier *a, const Frontier *b) {
  for (int track = 0; track < MOST_TRACKS; track++) {
    if (a->numbers[track] >= b->numbers[track]) continue;
    a->numbers[track] = b->numbers[track];
    a->nodes[track] = b->nodes[track];
  }
}

Status record_kernel(Recorder *recorder, CUfunction function, const CUlaunchConfig *config,
                     void *parameter, bool starts_early) {
  CUDA_KERNEL_NODE_PARAMS kernel = {function,          config->gridDimX,       config->gridDimY,
                                    config->gridDimZ,  config->blockDimX,      config->blockDimY,
                                    config->blockDimZ, config->sharedMemBytes, &parameter};
  CUgraphNode node;
  TRY(CU(cuGraphAddKernelNode, &node, recorder->graph, NULL, 0, &kernel));
  for (unsigned i = 0; i < config->numAttrs; i++)
    TRY(CU(cuGraphKernelNodeSetAttribute, node, config->attrs[i].id, &config->attrs[i].value));
  const CUgraphEdgeData early = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                 .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
  // Its own track comes first.
  for (int i = 0; i < MOST_TRACKS; i++) {
    int track = (recorder->track + i) % MOST_TRACKS;
    if (recorder->before.numbers[track])
      TRY(CU(cuGraphAddDependencies, recorder->graph, &recorder->before.nodes[track], &node,
             starts_early ? &early : NULL, 1));
  }
  recorder->before = (Frontier){0};
  recorder->before.nodes[recorder->track] = node;
  recorder->before.numbers[recorder->track] = ++recorder->count;
  return OK;
}
