// Hands a session's spans to ONNX Runtime's own profiler while that runs.
#pragma once

#include "base/timeline.h"
#include "ep/api.h"

MUST_USE Status profiler_create(Timeline *timeline, OrtEpProfilerImpl **out_profiler);
