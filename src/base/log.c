#include "base/log.h"

void log_message(const Logger *logger, LogLevel level, const char *format, ...) {
  if (!logger->write) return;
  va_list arguments;
  va_start(arguments, format);
  Status formatted = fail_va(STATUS_STOP, format, arguments);
  va_end(arguments);
  logger->write(logger->sink, level, formatted->message);
  status_free(formatted);
}
