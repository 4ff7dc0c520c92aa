#include "cuda/hopper.h"

Status encode_boxes(CUtensorMap *out_map, uint64_t address, Boxes b) {
  cuuint64_t sizes[] = {b.row_bytes / b.element_bytes, b.rows, 4, 4, b.rows / 32};
  cuuint32_t box[] = {b.box_bytes / b.element_bytes, b.box_rows, 4, 4, b.box_rows / 32};
  if (b.is_reordered) sizes[1] = box[1] = 2;
  const cuuint64_t pitches[] = {b.pitch, 8 * b.pitch, 2 * b.pitch, 32 * b.pitch};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  CUtensorMapSwizzle swizzle = b.box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                               : b.box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                               : b.box_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                   : CU_TENSOR_MAP_SWIZZLE_NONE;
  return CU(cuTensorMapEncodeTiled, out_map, b.type, b.is_reordered ? 5 : 2,
            device_pointer(address), sizes, pitches, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle, b.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

int shared_room(const Gpu *gpu, int blocks) {
  return (gpu->shared_bytes + RESERVED_BYTES) / blocks - RESERVED_BYTES;
}

int usable_multiprocessors(const Gpu *gpu, int cluster_blocks) {
  static const int of_132[] = {[1] = 132, [2] = 132, [3] = 108, [4] = 120, [6] = 96, [8] = 96};
  return gpu->multiprocessors * of_132[cluster_blocks] / 132;
}
