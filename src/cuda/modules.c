#include "cuda/modules.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/map.h"
#include "base/parallel.h"
#include "cuda/compiler.h"
#include "cuda/disk_cache.h"

// Kernels that no plan uses stay loaded up to this number, for the next plan or session.
enum { MOST_UNUSED = 512 };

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

static Status find_function(Module *module) {
  CUfunction function;
  TRY(CU(cuModuleGetFunction, &function, module->module, module->name));
  TRY(CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
         module->shared_bytes));
  // Kernels with different shares of shared memory could not overlap on a multiprocessor.
  TRY(CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100));
  module->function = function;
  return OK;
}

static Status load_binary(Module *module, const void *binary) {
  TRY(gpu_enter(module->gpu));
  CUmodule loaded = NULL;
  Status status = CU(cuModuleLoadData, &loaded, binary);
  module->module = loaded;
  if (!status) status = find_function(module);
  if (status && loaded) driver.cuModuleUnload(loaded);
  if (status) module->module = NULL;
  gpu_leave();
  return status;
}

// The driver may refuse an entry that a later NVRTC has left on disk.
static Status load_or_compile(Module *module) {
  size_t size = 0;
  void *binary = disk_cache_load(module->source, &size);
  if (binary) status_free(load_binary(module, binary));
  free(binary);
  if (module->function) return OK;
  binary = NULL;
  Status status =
      nvrtc_compile(module->name, module->source, module->gpu->architecture, &binary, &size);
  if (!status) disk_cache_store(module->source, binary, size);
  if (!status) status = load_binary(module, binary);
  free(binary);
  return status;
}

static Status load(void *context, int index) {
  Module *module = ((Module **)context)[index];
  pthread_mutex_lock(&module->loading);
  Status status = module->function ? OK : load_or_compile(module);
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
