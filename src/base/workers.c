#include "base/workers.h"

static _Thread_local const Workers *lent;

void workers_lend(const Workers *workers) { lent = workers; }

void workers_run(int64_t count, Task *task, void *context) {
  if (lent && count > 1) {
    lent->run(lent->pool, task, (size_t)count, context);
    return;
  }
  for (int64_t i = 0; i < count; i++) task(context, (size_t)i);
}
