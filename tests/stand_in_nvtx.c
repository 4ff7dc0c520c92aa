// A stand-in for a profiler that listens to NVTX. It prints each range between < and >.
#include <stddef.h>
#include <stdio.h>

// As in NVTX's nvtxTypes.h.
enum { CALLBACKS = 1, CORE = 1, RANGE_PUSH = 9, RANGE_POP = 11 };
typedef struct {
  size_t size;
  int (*find_table)(int module, void ****out_table, unsigned *out_count);
} Callbacks;

static int push(const char *name) { return printf("<%s", name); }
static int pop(void) { return putchar('>'); }

int InitializeInjectionNvtx2(const Callbacks *(*exported)(unsigned which)) {
  void ***table;
  unsigned count;
  exported(CALLBACKS)->find_table(CORE, &table, &count);
  *table[RANGE_PUSH] = (void *)push;
  *table[RANGE_POP] = (void *)pop;
  return 1;
}
