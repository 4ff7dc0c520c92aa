#include "cuda/compiler.h"

#include <nvrtc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/arena.h"
#include "base/counters.h"
#include "base/kernel_files.h"
#include "base/library.h"
#include "cuda/driver.h"

#define NVRTC_FUNCTIONS(X) \
  X(nvrtcCreateProgram)    \
  X(nvrtcDestroyProgram)   \
  X(nvrtcCompileProgram)   \
  X(nvrtcGetErrorString)   \
  X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN)

static struct { NVRTC_FUNCTIONS(FUNCTION_POINTER) } nvrtc;

Status nvrtc_load(void) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static const char *const names[] = {NVRTC_FUNCTIONS(FUNCTION_NAME)};
  void *library;
  pthread_mutex_lock(&lock);
  Status status = OK;
  if (!nvrtc.nvrtcGetCUBIN && !(status = cuda_library_open("libnvrtc.so.13", &library)))
    status = library_bind(library, names, COUNT_OF(names), &nvrtc);
  pthread_mutex_unlock(&lock);
  return status;
}

static Status compile_failure(nvrtcProgram program, const char *name, nvrtcResult result) {
  size_t size = 0;
  nvrtc.nvrtcGetProgramLogSize(program, &size);
  char *log = calloc(size + 1, 1);
  if (log) nvrtc.nvrtcGetProgramLog(program, log);
  Status status = fail(STATUS_INTERNAL, "kernel %s does not compile (%s):\n%.4000s", name,
                       nvrtc.nvrtcGetErrorString(result), log ? log : "");
  free(log);
  return status;
}

Status nvrtc_compile(const char *name, const char *source, int architecture, void **out_binary,
                     size_t *out_size) {
  TRY(nvrtc_load());
  nvrtcProgram program;
  if (nvrtc.nvrtcCreateProgram(&program, source, name, kernel_file_count, kernel_file_texts,
                               kernel_file_names))
    return out_of_memory();
  char target[32];
  snprintf(target, sizeof target, "-arch=sm_%d%s", architecture, architecture == 90 ? "a" : "");
  // By default it raises the stack limit of the whole process while it works.
  const char *options[] = {target, "-std=c++17", "-default-device", "-no-cache",
                           "-modify-stack-limit=false"};
  nvrtcResult result = nvrtc.nvrtcCompileProgram(program, COUNT_OF(options), options);
  if (!result) result = nvrtc.nvrtcGetCUBINSize(program, out_size);
  if (!result)
    result = (*out_binary = malloc(*out_size)) ? nvrtc.nvrtcGetCUBIN(program, *out_binary)
                                               : NVRTC_ERROR_OUT_OF_MEMORY;
  Status status = result ? compile_failure(program, name, result) : OK;
  nvrtc.nvrtcDestroyProgram(&program);
  counters.kernels_compiled++;
  return status;
}
