#include "base/library.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

Status library_open(const char *name, void **out_library) {
  *out_library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  return *out_library ? OK : fail(STATUS_PLATFORM, "%s", dlerror());
}

static char folder[PATH_MAX];

// At load, while a relative path to this library still means what it did.
__attribute__((constructor)) static void find_folder(void) {
  Dl_info self;
  if (dladdr(folder, &self) && realpath(self.dli_fname, folder)) *strrchr(folder, '/') = '\0';
}

bool library_is_beside(const char *relative) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, relative);
  return !access(path, R_OK);
}

bool library_find_beside(const char *relative, const char *pattern, char *out_name, size_t size) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, relative);
  DIR *entries = opendir(path);
  if (!entries) return false;
  const struct dirent *entry;
  do entry = readdir(entries);
  while (entry && fnmatch(pattern, entry->d_name, 0));
  bool found = entry && snprintf(out_name, size, "%s", entry->d_name) < (int)size;
  closedir(entries);
  return found;
}

Status library_open_beside(const char *relative, void **out_library) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, relative);
  return library_open(path, out_library);
}

Status library_bind(void *library, const char *const *names, int count, void *out_functions) {
  for (int i = 0; i < count; i++) {
    void *symbol = dlsym(library, names[i]);
    if (!symbol) return fail(STATUS_PLATFORM, "%s", dlerror());
    memcpy((char *)out_functions + i * sizeof symbol, &symbol, sizeof symbol);
  }
  return OK;
}
