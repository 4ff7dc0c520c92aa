// The threads that share a run's tasks. They are the caller's: ONNX Runtime lends the session's
// own pool for the length of a run, so its size, affinity and spinning are the user's settings.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef void Task(void *context, size_t index);

typedef struct Workers {
  void (*run)(void *pool, Task *task, size_t count, void *context);
  void *pool;
} Workers;

// For this thread's runs, until the next call. With NULL it works alone.
void workers_lend(const Workers *workers);

// Tasks are cut by sizes alone, so that the number of threads cannot change a result.
void workers_run(int64_t count, Task *task, void *context);
