// The provider of one session: it claims nodes, and compiles each group of them.
#pragma once

#include "ep/api.h"

enum { NO_DEVICE_TENSORS = -1 };

// `tensor_device` is the id of the device on which ONNX Runtime will keep the session's tensors.
MUST_USE Status provider_create(const char *name, int tensor_device,
                                const OrtSessionOptions *session, const OrtLogger *logger,
                                OrtEp **out_ep);
void provider_destroy(OrtEp *ep);
