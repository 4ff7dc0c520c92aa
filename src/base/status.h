// Errors as values. NULL is success; whoever receives an error owns it.
#pragma once

#include <stdarg.h>
#include <stddef.h>

#define MUST_USE __attribute__((warn_unused_result))
#define PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

typedef enum {
  STATUS_INVALID,      // the caller's model, data or options are wrong
  STATUS_UNSUPPORTED,  // legal, but past a limit of ours
  STATUS_NO_MEMORY,
  STATUS_PLATFORM,  // a driver or library is missing or has failed
  STATUS_INTERNAL,
  STATUS_STOP,  // no error: a lowering has left early on purpose
} StatusCode;

typedef struct Error {
  StatusCode code;
  const char *message;
} Error;

typedef const Error *Status;

#define OK ((Status)NULL)
#define TRY(call)                        \
  do {                                   \
    Status try_status_ = (call);         \
    if (try_status_) return try_status_; \
  } while (0)

MUST_USE Status fail(StatusCode code, const char *format, ...) PRINTF(2, 3)
    __attribute__((returns_nonnull));
MUST_USE Status fail_va(StatusCode code, const char *format, va_list arguments)
    __attribute__((returns_nonnull));
MUST_USE Status out_of_memory(void) __attribute__((returns_nonnull));

// Consumes `status` and returns it as "context: message". Success passes through.
MUST_USE Status annotate(Status status, const char *format, ...) PRINTF(2, 3);

void status_free(Status status);
