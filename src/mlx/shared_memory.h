// Memory that MLX on `device` wraps at no cost, however often.
#pragma once

#include "base/options.h"

MUST_USE Status shared_allocate(int device, const Options *options, size_t bytes, void **out_data);
void shared_free(int device, void *data);
