// The library to which the provider hands each launch of a Metal kernel. It has a script compile
// the source, once. The build defines PYTHON, SCRIPT and FOLDER.
#include <dlfcn.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <string>

#ifndef PYTHON  // for linters
#define PYTHON ""
#define SCRIPT ""
#define FOLDER ""
#endif

extern "C" bool emulate_metal(const char *source, void **buffers, size_t *bytes, int groups,
                              int threads) {
  std::string path = FOLDER "/" + std::to_string(std::hash<std::string>()(source));
  if (FILE *file = fopen(path.c_str(), "wxe")) {
    fputs(source, file);
    fclose(file);
    const char *command[] = {PYTHON, "-I", "-S", SCRIPT, path.c_str(), nullptr};
    pid_t child;
    if (!posix_spawn(&child, PYTHON, nullptr, nullptr, const_cast<char **>(command), environ))
      waitpid(child, nullptr, 0);
  }
  void *library = dlopen((path + ".so").c_str(), RTLD_NOW);
  using Launch = bool (*)(void **, size_t *, int, int);
  return library &&
         reinterpret_cast<Launch>(dlsym(library, "launch"))(buffers, bytes, groups, threads);
}
