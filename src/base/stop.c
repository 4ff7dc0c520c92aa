#include "base/stop.h"

_Thread_local const bool *stop_flag;

Status stop_check(void) {
  if (!stop_flag || !__atomic_load_n(stop_flag, __ATOMIC_RELAXED)) return OK;
  return fail(STATUS_PLATFORM, "the run was ended, as its terminate flag is set");
}
