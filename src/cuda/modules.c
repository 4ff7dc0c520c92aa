#include "cuda/modules.h"

#include <inttypes.h>
#include <nvrtc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/counters.h"
#include "base/library.h"
#include "base/map.h"
#include "base/parallel.h"
#include "cuda/disk_cache.h"

// Kernels that no plan uses stay loaded up to this number, for the next plan or session.
enum { MOST_UNUSED = 512 };

#define NVRTC_FUNCTIONS(X) \
  X(nvrtcCreateProgram)    \
  X(nvrtcDestroyProgram)   \
  X(nvrtcCompileProgram)   \
  X(nvrtcGetErrorString)   \
  X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN)

static struct { NVRTC_FUNCTIONS(FUNCTION_POINTER) } nvrtc;

struct Module {
  const Gpu *gpu;
  uint64_t hash;
  char *source;  // it begins with a comment that holds all else that the binary depends on
  const char *name;
  int shared_bytes;
  pthread_mutex_t loading;
  CUmodule module;
  _Atomic(CUfunction) function;
  int references;
  Module *next;  // from the most recently acquired
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Module *all_modules;

Status nvrtc_load(void) {
  static const char *const names[] = {NVRTC_FUNCTIONS(FUNCTION_NAME)};
  void *library;
  pthread_mutex_lock(&lock);
  Status status = OK;
  if (!nvrtc.nvrtcGetCUBIN && !(status = cuda_library_open("libnvrtc.so.13", &library)))
    status = library_bind(library, names, COUNT_OF(names), &nvrtc);
  pthread_mutex_unlock(&lock);
  return status;
}

static Status compile_failure(nvrtcProgram program, const Module *module, nvrtcResult result) {
  size_t size = 0;
  nvrtc.nvrtcGetProgramLogSize(program, &size);
  char *log = calloc(size + 1, 1);
  if (log) nvrtc.nvrtcGetProgramLog(program, log);
  Status status = fail(STATUS_INTERNAL, "kernel %s does not compile (%s):\n%.4000s", module->name,
                       nvrtc.nvrtcGetErrorString(result), log ? log : "");
  free(log);
  return status;
}

static Status compile(const Module *module, void **out_binary, size_t *out_size) {
  TRY(nvrtc_load());
  nvrtcProgram program;
  if (nvrtc.nvrtcCreateProgram(&program, module->source, module->name, kernel_file_count,
                               kernel_file_texts, kernel_file_names))
    return out_of_memory();
  char target[32];
  snprintf(target, sizeof target, "-arch=sm_%d%s", module->gpu->architecture,
           module->gpu->architecture == 90 ? "a" : "");
  const char *options[] = {target, "-std=c++17", "-default-device", "-no-cache"};
  nvrtcResult result = nvrtc.nvrtcCompileProgram(program, COUNT_OF(options), options);
  if (!result) result = nvrtc.nvrtcGetCUBINSize(program, out_size);
  if (!result)
    result = (*out_binary = malloc(*out_size)) ? nvrtc.nvrtcGetCUBIN(program, *out_binary)
                                               : NVRTC_ERROR_OUT_OF_MEMORY;
  Status status = result ? compile_failure(program, module, result) : OK;
  nvrtc.nvrtcDestroyProgram(&program);
  counters.kernels_compiled++;
  return status;
}

static Status load_binary(Module *module, const void *binary) {
  CUfunction function;
  if (!module->module) TRY(CU(cuModuleLoadData, &module->module, binary));
  TRY(CU(cuModuleGetFunction, &function, module->module, module->name));
  TRY(CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
         module->shared_bytes));
  // Kernels with different shares of shared memory could not overlap on a multiprocessor.
  TRY(CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100));
  module->function = function;
  return OK;
}

static Status load(void *context, int index) {
  Module *module = ((Module **)context)[index];
  Status status = OK;
  pthread_mutex_lock(&module->loading);
  if (!module->function) {
    size_t size = 0;
    void *binary = disk_cache_load(module->source, &size);
    if (!binary && !(status = compile(module, &binary, &size)))
      disk_cache_store(module->source, binary, size);
    if (!status && !(status = gpu_enter(module->gpu))) {
      status = load_binary(module, binary);
      gpu_leave();
    }
    free(binary);
  }
  pthread_mutex_unlock(&module->loading);
  return status;
}

Status modules_load(Module *const *modules, int count) {
  Module **missing = (Module **)calloc(count + 1, sizeof(Module *));
  if (!missing) return out_of_memory();
  int distinct = 0;
  for (int i = 0; i < count; i++) {
    int seen = 0;
    while (seen < distinct && missing[seen] != modules[i]) seen++;
    if (seen == distinct && !modules[i]->function) missing[distinct++] = modules[i];
  }
  Status status = parallel_for(distinct, load, (void *)missing);
  free((void *)missing);
  return status;
}

CUfunction module_function(const Module *module) { return module->function; }

static void destroy(Module *module) {
  Status status = gpu_enter(module->gpu);
  if (!status && module->module) driver.cuModuleUnload(module->module);
  if (!status) gpu_leave();
  status_free(status);
  free(module->source);
  free(module);
}

// Takes out the module that equals `wanted`, and on the way drops the unused ones past the bound.
static Module *unlink_equal(const Module *wanted) {
  int unused = 0;
  for (Module **link = &all_modules, *module; (module = *link);) {
    bool equal = module->hash == wanted->hash && module->gpu == wanted->gpu &&
                 !strcmp(module->source, wanted->source);
    if (!equal && (module->references || ++unused <= MOST_UNUSED)) {
      link = &module->next;
      continue;
    }
    *link = module->next;
    if (equal) return module;
    destroy(module);
  }
  return NULL;
}

static uint64_t digest_of_includes(const char *source) {
  static const char directive[] = "#include \"";
  uint64_t digest = 0;
  while ((source = strstr(source, directive))) {
    source += strlen(directive);
    for (int i = 0; i < kernel_file_count; i++)
      if (!strncmp(source, kernel_file_names[i], strlen(kernel_file_names[i])))
        digest = hash_bytes(digest, kernel_file_digests[i], strlen(kernel_file_digests[i]));
  }
  return digest;
}

Status module_acquire(const Gpu *gpu, const char *name, const char *source, int shared_bytes,
                      Module **out_module) {
  Module *wanted = malloc(sizeof *wanted);
  if (!wanted) return out_of_memory();
  *wanted = (Module){
      .gpu = gpu, .name = name, .shared_bytes = shared_bytes, .loading = PTHREAD_MUTEX_INITIALIZER};
  int size = asprintf(&wanted->source, "// %s sm_%d %d %016" PRIx64 "\n%s", name, gpu->architecture,
                      shared_bytes, digest_of_includes(source), source);
  if (size < 0) {
    free(wanted);
    return out_of_memory();
  }
  wanted->hash = hash_bytes(0, wanted->source, size);
  pthread_mutex_lock(&lock);
  Module *module = unlink_equal(wanted);
  if (module) {
    free(wanted->source);
    free(wanted);
  } else {
    module = wanted;
  }
  module->references++;
  module->next = all_modules;
  *out_module = all_modules = module;
  pthread_mutex_unlock(&lock);
  return OK;
}

void module_release(Module *module) {
  if (!module) return;
  pthread_mutex_lock(&lock);
  module->references--;
  pthread_mutex_unlock(&lock);
}
