// Messages go to the host's logger, never to a stream of the process.
#pragma once

#include "base/status.h"

typedef enum { LOG_VERBOSE, LOG_INFO, LOG_WARNING } LogLevel;

typedef struct Logger {
  void (*write)(const void *sink, LogLevel level, const char *message);  // NULL logs nothing
  const void *sink;
} Logger;

void log_message(const Logger *logger, LogLevel level, const char *format, ...) PRINTF(3, 4);
