#include "cuda/probe.h"

#include <nvtx3/nvToolsExt.h>
#include <pthread.h>

#include "cuda/modules.h"

enum { QUESTION = 14, ANSWER = 3 * QUESTION };

static const char source[] = "extern \"C\" __global__ void probe(int *word) { *word *= 3; }\n";

static Status launch(const Module *module, int *word) {
  *word = QUESTION;
  CUlaunchConfig config = {1, 1, 1, 1, 1, 1, 0, CU_STREAM_PER_THREAD};
  TRY(CU(cuLaunchKernelEx, &config, module_function(module), (void *[]){(void *)&word}, NULL));
  TRY(CU(cuStreamSynchronize, CU_STREAM_PER_THREAD));
  return *word == ANSWER ? OK : fail(STATUS_PLATFORM, "it gives %d in place of %d", *word, ANSWER);
}

static Status run(const Gpu *gpu, const Module *module) {
  TRY(gpu_enter(gpu));
  int *word;
  Status status = CU(cuMemHostAlloc, (void **)&word, sizeof *word, CU_MEMHOSTALLOC_DEVICEMAP);
  if (!status) {
    status = launch(module, word);
    driver.cuMemFreeHost(word);
  }
  gpu_leave();
  return status;
}

static Status compile_and_run(Gpu *gpu) {
  nvtxInitialize(NULL);  // before runs on several threads could race to do it
  if (!gpu->context) TRY(CU(cuDevicePrimaryCtxRetain, &gpu->context, gpu->device));
  Module *module;
  TRY(module_acquire(gpu, "probe", source, 0, &module));
  Status status = modules_load(&module, 1);
  if (!status) status = run(gpu, module);
  module_release(module);
  return status;
}

Status cuda_probe(const Gpu *gpu) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  // Copies, so that the GPU is still to be opened by the first session, with its limits.
  static struct Probed {
    Gpu gpu;
    bool works;
  } all[MAX_GPUS];
  pthread_mutex_lock(&lock);
  struct Probed *probed = all;
  while (probed->gpu.architecture && probed->gpu.index != gpu->index) probed++;
  if (!probed->gpu.architecture)
    probed->gpu =
        (Gpu){.index = gpu->index, .device = gpu->device, .architecture = gpu->architecture};
  Status status = probed->works ? OK : compile_and_run(&probed->gpu);
  probed->works = !status;
  pthread_mutex_unlock(&lock);
  return status;
}
