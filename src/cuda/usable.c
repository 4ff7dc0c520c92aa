#include "cuda/usable.h"

#include <glob.h>
#include <stdio.h>
#include <string.h>

#include "base/library.h"
#include "cuda/compiler.h"
#include "cuda/probe.h"
#include "mlx/bridge.h"

#define INSTALL_EXTRA "pip install 'onnxruntime-ep-mlx-c[cuda13]'"
#define OUR_MLX "mlx_cuda_13-" MLX_PINNED_VERSION

// Loading MLX takes a while and few models need it, so until one does, only its files are looked
// at. Each build of it installs the same libmlx.so; the name of the wheel tells them apart.
static Status check_mlx(void) {
  if (!library_is_beside("../mlx/lib/libmlx.so"))
    return fail(STATUS_PLATFORM, "MLX for CUDA is not installed. Run: " INSTALL_EXTRA);
  char other[128];
  if (library_is_beside("../" OUR_MLX ".dist-info") ||
      !library_find_beside("..", "mlx_c*.dist-info", other, sizeof other))
    return OK;
  return fail(STATUS_PLATFORM,
              "the installed MLX is %.*s, but " OUR_MLX
              " is needed. Run: pip uninstall -y %.*s && " INSTALL_EXTRA,
              (int)(strlen(other) - strlen(".dist-info")), other, (int)strcspn(other, "-"), other);
}

static Status check_nvrtc(void) {
  Status cause = nvrtc_load();
  if (!cause) return OK;
  Status status =
      fail(STATUS_PLATFORM, "a CUDA library is missing (%s). Run: " INSTALL_EXTRA, cause->message);
  status_free(cause);
  return status;
}

Status cuda_usable_gpus(Gpu **out_gpus, int *out_count) {
  TRY(cuda_gpus(out_gpus, out_count));
  Status status = check_mlx();
  if (!status) status = check_nvrtc();
  if (status) *out_count = 0;
  return status;
}

Status cuda_check_gpu(const Gpu *gpu) {
  Status cause = cuda_probe(gpu);
  if (!cause) return OK;
  const char *mend = cause->code == STATUS_INTERNAL  // the kernel does not compile
                         ? "Run: pip install --force-reinstall 'nvidia-cuda-nvrtc==13.0.*'"
                         : "To see its state and who holds its memory, run: nvidia-smi";
  Status status = fail(STATUS_PLATFORM, "a test kernel fails on %s (%.600s). %s", gpu->name,
                       cause->message, mend);
  status_free(cause);
  return status;
}

static bool is_nvidia_display(const char *uevent_path) {
  char text[512] = "";
  FILE *file = fopen(uevent_path, "re");
  if (!file) return false;
  text[fread(text, 1, sizeof text - 1, file)] = '\0';
  fclose(file);
  return strstr(text, "PCI_ID=10DE:") && strstr(text, "PCI_CLASS=30");
}

bool cuda_gpu_is_present(void) {
  if (cuda_driver_suggests_gpu()) return true;
  glob_t devices = {0};
  bool found = false;
  glob("/sys/bus/pci/devices/*/uevent", GLOB_NOSORT, NULL, &devices);
  for (size_t i = 0; i < devices.gl_pathc && !found; i++)
    found = is_nvidia_display(devices.gl_pathv[i]);
  globfree(&devices);
  return found;
}
