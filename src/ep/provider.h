// The provider of one session: it claims nodes, and compiles each group of them.
#pragma once

#include "ep/api.h"

MUST_USE Status provider_create(const char *name, bool device_tensors,
                                const OrtSessionOptions *session, const OrtLogger *logger,
                                OrtEp **out_ep);
void provider_destroy(OrtEp *ep);
