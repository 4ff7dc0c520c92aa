// Loading the shared libraries that are installed with or beside this one.
#pragma once

#include <stdbool.h>

#include "base/status.h"

// Whether there is a file at `relative` to the folder of this library.
bool library_is_beside(const char *relative);

// Finds an entry that matches `pattern`, as in a shell, in the folder at `relative`.
bool library_find_beside(const char *relative, const char *pattern, char *out_name, size_t size);

// Opens `relative` to the folder of this library. The library stays loaded.
MUST_USE Status library_open_beside(const char *relative, void **out_library);

// Opens `name` on the system's search path.
MUST_USE Status library_open(const char *name, void **out_library);

// Fills `out_functions`, a struct of `count` function pointers, with the symbols of those names.
MUST_USE Status library_bind(void *library, const char *const *names, int count,
                             void *out_functions);
