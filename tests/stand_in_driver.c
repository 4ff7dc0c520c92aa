// A stand-in for libcuda.so.1 whose kernels do nothing, but for the probe. With it, a machine
// without a GPU plans steps and compiles every kernel. stand_in.py makes each function that is not
// here succeed.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, POOLS = 115, DYNAMIC_SHARED = 8, PAGE = 4096 };

static int setting(const char *name, int fallback) {
  const char *text = getenv(name);
  return text ? (int)strtol(text, NULL, 10) : fallback;
}

static int give(int *out, int value) {
  *out = value;
  return 0;
}

static int allocate(void **out, size_t bytes) { return (*out = calloc(bytes + 1, 1)) ? 0 : 2; }

static int release(void *memory) {
  free(memory);
  return 0;
}

static int handle(void **out) {
  *out = (void *)out;
  return 0;
}

int cuInit(void) { return setting("STAND_IN_INIT_RESULT", 0); }
int cuDriverGetVersion(int *out) { return give(out, setting("STAND_IN_VERSION", 13000)); }
int cuDeviceGetCount(int *out) { return give(out, setting("STAND_IN_GPUS", 1)); }
int cuDeviceGetName(char *out, int size) { return snprintf(out, size, "Stand-in GPU") < 0; }

static int shared_bytes(int architecture) {
  return (architecture == 80                                  ? 163
          : architecture / 10 == 9 || architecture / 10 == 10 ? 227
                                                              : 99) *
         1024;
}

int cuFuncSetAttribute(void *function, int attribute, int value) {
  (void)function;
  return attribute == DYNAMIC_SHARED && value > shared_bytes(setting("STAND_IN_ARCHITECTURE", 90));
}

int cuDeviceGetAttribute(int *out, int attribute) {
  int architecture = setting("STAND_IN_ARCHITECTURE", 90);
  if (attribute == POOLS) return give(out, setting("STAND_IN_POOLS", 1));
  if (attribute == MAJOR || attribute == MINOR)
    return give(out, attribute == MAJOR ? architecture / 10 : architecture % 10);
  return give(out, attribute == MULTIPROCESSORS ? 132 : shared_bytes(architecture));
}

int cuMemAlloc_v2(void **out, size_t bytes) { return allocate(out, bytes); }
int cuMemAllocFromPoolAsync(void **out, size_t bytes) { return allocate(out, bytes); }
// As with the real driver, a fork shares this memory. Its size is in the page before it.
int cuMemHostAlloc(void **out, size_t bytes) {
  size_t *start =
      mmap(NULL, PAGE + bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return 2;
  *start = PAGE + bytes;
  *out = (char *)start + PAGE;
  return 0;
}
int cuMemFree_v2(void *memory) { return release(memory); }
int cuMemFreeAsync(void *memory) { return release(memory); }
int cuMemFreeHost(char *memory) { return munmap(memory - PAGE, *(size_t *)(memory - PAGE)); }
int cuDevicePrimaryCtxRetain(void **out) { return handle(out); }
int cuMemPoolCreate(void **out) { return handle(out); }
int cuGraphInstantiateWithFlags(void **out) { return handle(out); }

// It can refuse the first binary, as one for a later driver.
int cuModuleLoadData(void) {
  static int loads;
  return loads++ ? 0 : setting("STAND_IN_FIRST_LOAD_RESULT", 0);
}

static int probe;

int cuModuleGetFunction(void **out, void *module, const char *name) {
  (void)module;
  *out = strcmp(name, "probe") ? (void *)out : &probe;
  return 0;
}

int cuLaunchKernelEx(void *config, void *function, int ***arguments) {
  (void)config;
  if (function != &probe) return 0;
  **arguments[0] *= setting("STAND_IN_PROBE_FACTOR", 3);
  return setting("STAND_IN_PROBE_RESULT", 0);
}
