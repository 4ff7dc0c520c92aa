// A JSON array of Chrome trace events. Sessions that name one file while it is open share it, and
// it is whole after each of them. Any thread may call these.
#pragma once

#include "base/timeline.h"

typedef struct TraceFile TraceFile;

// The first to open a file empties it, so a bad path fails while that can be reported.
MUST_USE Status trace_file_open(const char *path, TraceFile **out_file);
// Adds the timeline's events, to which nobody may add meanwhile, and gives the file up.
void trace_file_close(TraceFile *file, const Timeline *timeline);
