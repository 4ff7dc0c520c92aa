// A Mac has no NCCL.
#include "distributed/carrier.h"

const Carrier *const nccl_carrier = NULL;
