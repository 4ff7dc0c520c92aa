#include "base/process.h"

#include <unistd.h>

Status check_not_forked(pid_t owner, const char *what) {
  if (!owner || owner == getpid()) return OK;
  return fail(STATUS_PLATFORM, "%s does not survive a fork: start worker processes with 'spawn'",
              what);
}
