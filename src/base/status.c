#include "base/status.h"

#include <stdio.h>
#include <stdlib.h>

static const Error no_memory = {STATUS_NO_MEMORY, "out of host memory"};

Status out_of_memory(void) { return &no_memory; }

Status fail_va(StatusCode code, const char *format, va_list arguments) {
  va_list measured;
  va_copy(measured, arguments);
  size_t size = (size_t)vsnprintf(NULL, 0, format, measured) + 1;
  va_end(measured);
  Error *error = malloc(sizeof *error + size);
  if (!error) return &no_memory;
  char *message = (char *)(error + 1);
  vsnprintf(message, size, format, arguments);
  *error = (Error){code, message};
  return error;
}

Status fail(StatusCode code, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  Status status = fail_va(code, format, arguments);
  va_end(arguments);
  return status;
}

Status annotate(Status status, const char *format, ...) {
  if (!status) return OK;
  va_list arguments;
  va_start(arguments, format);
  Status context = fail_va(status->code, format, arguments);
  va_end(arguments);
  Status joined = fail(status->code, "%s: %s", context->message, status->message);
  status_free(context);
  status_free(status);
  return joined;
}

void status_free(Status status) {
  if (status != &no_memory) free((void *)status);
}
