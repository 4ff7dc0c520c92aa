#include "cuda/disk_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/map.h"
#include "base/options.h"

enum { MOST_BYTES = 256 << 20, STORES_BETWEEN_PRUNING = 256 };

// An entry is this, its key, and its data.
typedef struct {
  uint64_t key_size, size, checksum;
} Header;

static bool is_private(const struct stat *info) {
  return info->st_uid == geteuid() && !(info->st_mode & (S_IWGRP | S_IWOTH));
}

// Made if need be; NULL if there is none that is private. The caller frees the path.
static char *cache_folder(void) {
  const char *chosen = variable("ONNXRUNTIME_EP_MLX_CACHE_DIR"), *xdg = variable("XDG_CACHE_HOME"),
             *home = variable("HOME");
  char *path = NULL;
  int length = chosen ? asprintf(&path, "%s/kernels", chosen)
               : xdg  ? asprintf(&path, "%s/onnxruntime-ep-mlx/kernels", xdg)
               : home ? asprintf(&path, "%s/.cache/onnxruntime-ep-mlx/kernels", home)
                      : -1;
  if (length < 0) return NULL;
  for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = '\0';
    mkdir(path, S_IRWXU);
  }
  mkdir(path, S_IRWXU);
  struct stat info;
  if (!stat(path, &info) && S_ISDIR(info.st_mode) && is_private(&info)) return path;
  free(path);
  return NULL;
}

static bool entry_path(const char *key, char *out_path) {
  char *folder = cache_folder();
  bool fits = folder && snprintf(out_path, PATH_MAX, "%s/%016" PRIx64, folder,
                                 hash_bytes(0, key, strlen(key))) < PATH_MAX;
  free(folder);
  return fits;
}

static void *read_entry(FILE *file, const char *key, size_t *out_size) {
  struct stat info;
  Header header;
  size_t key_size = strlen(key);
  if (fstat(fileno(file), &info) || !is_private(&info) ||
      fread(&header, sizeof header, 1, file) != 1 || header.key_size != key_size ||
      header.size > MOST_BYTES)
    return NULL;
  char *data = malloc(key_size + header.size);
  if (data && fread(data, key_size, 1, file) == 1 && !memcmp(data, key, key_size) &&
      fread(data, header.size, 1, file) == 1 &&
      hash_bytes(0, data, header.size) == header.checksum) {
    futimens(fileno(file), NULL);  // pruning goes by last use
    *out_size = header.size;
    return data;
  }
  free(data);
  return NULL;
}

void *disk_cache_load(const char *key, size_t *out_size) {
  char path[PATH_MAX];
  FILE *file = entry_path(key, path) ? fopen(path, "rbe") : NULL;
  if (!file) return NULL;
  void *data = read_entry(file, key, out_size);
  fclose(file);
  return data;
}

typedef struct {
  const char *name;
  time_t used;
  off_t size;
} File;

static int newest_first(const void *a, const void *b) {
  time_t left = ((const File *)a)->used, right = ((const File *)b)->used;
  return (left < right) - (left > right);
}

// The folder may be one that holds a user's own files too.
static int is_entry(const struct dirent *file) {
  return strspn(file->d_name, "0123456789abcdef") == 16 &&
         (!file->d_name[16] || !fnmatch(".??????", file->d_name + 16, 0));
}

static void prune(const char *folder) {
  struct dirent **names;
  int directory = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC), count = 0;
  int listed = directory < 0 ? -1 : scandir(folder, &names, is_entry, NULL);
  File *files = listed > 0 ? calloc(listed, sizeof *files) : NULL;
  for (int i = 0; files && i < listed; i++) {
    struct stat info;
    if (!fstatat(directory, names[i]->d_name, &info, 0) && S_ISREG(info.st_mode))
      files[count++] = (File){names[i]->d_name, info.st_mtime, info.st_size};
  }
  if (files) qsort(files, count, sizeof *files, newest_first);
  for (off_t i = 0, total = 0; i < count; i++)
    if ((total += files[i].size) > MOST_BYTES) unlinkat(directory, files[i].name, 0);
  free(files);
  for (int i = 0; i < listed; i++) free(names[i]);
  if (listed >= 0) free((void *)names);
  if (directory >= 0) close(directory);
}

// Written under another name and renamed, so that a reader never sees a part.
void disk_cache_store(const char *key, const void *data, size_t size) {
  static atomic_uint stores;
  char path[PATH_MAX], partial[PATH_MAX + 8];
  if (!entry_path(key, path)) return;
  snprintf(partial, sizeof partial, "%s.XXXXXX", path);
  int descriptor = mkostemp(partial, O_CLOEXEC);
  FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "wb");
  if (!file) return;
  Header header = {strlen(key), size, hash_bytes(0, data, size)};
  bool written = fwrite(&header, sizeof header, 1, file) && fwrite(key, header.key_size, 1, file) &&
                 fwrite(data, size, 1, file);
  if (fclose(file) || !written || rename(partial, path)) unlink(partial);
  *strrchr(path, '/') = '\0';
  if (stores++ % STORES_BETWEEN_PRUNING == 0) prune(path);
}
