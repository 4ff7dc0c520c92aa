#include "cuda/hopper.h"

Status encode_boxes(CUtensorMap *out_map, uint64_t address, Boxes b) {
  int run = b.lanes ? 4 * b.lanes : 1;
  cuuint64_t sizes[] = {b.row_bytes / b.element_bytes, b.rows, 4, b.lanes / 2, b.rows / run};
  cuuint32_t box[] = {b.box_bytes / b.element_bytes, b.box_rows, 4, b.lanes / 2, b.box_rows / run};
  if (b.lanes) sizes[1] = box[1] = 2;
  const cuuint64_t pitches[] = {b.pitch, b.lanes * b.pitch, 2 * b.pitch, run * b.pitch};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  CUtensorMapSwizzle swizzle = b.box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                               : b.box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                               : b.box_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                   : CU_TENSOR_MAP_SWIZZLE_NONE;
  return CU(cuTensorMapEncodeTiled, out_map, b.type, b.lanes ? 5 : 2, device_pointer(address),
            sizes, pitches, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, b.promotion,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

int shared_room(const Gpu *gpu, int blocks) {
  return (gpu->shared_bytes + RESERVED_BYTES) / blocks - RESERVED_BYTES;
}

int cluster_room(const Gpu *gpu, int blocks) {
  static const int of_132[MOST_CLUSTER_BLOCKS + 1] = {0, 132, 66, 39, 30, 22, 17, 15, 15};
  return gpu->multiprocessors * of_132[blocks] / 132;
}
