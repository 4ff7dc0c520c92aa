// Schemas for the collective operators, which ONNX Runtime lacks: two methods of the factory.
#pragma once

#include "ep/api.h"

OrtStatus *schemas_count_domains(OrtEpFactory *factory, size_t *out_count);
OrtStatus *schemas_get_domains(OrtEpFactory *factory, OrtCustomOpDomain **out_domains,
                               size_t count);
