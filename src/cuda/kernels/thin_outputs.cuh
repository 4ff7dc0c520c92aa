// The results that a thread of a thin layer finishes, and the layer's place among other kernels.
#pragma once
#include "thin_weights.cuh"

struct Outputs {
  static constexpr int WIDTH = TILES * TILE_OUTPUTS, COUNT = (ROWS * WIDTH + THREADS - 1) / THREADS;
  const Args &a;
  float biases[COUNT][1] = {}, addends[COUNT][1] = {};

  template <class Visit>
  __forceinline__ void each(Visit visit) {
    EACH (i, COUNT) {
      const u32 place = threadIdx.x + i * THREADS, row = place / WIDTH;
      const Index column = first_output(blockIdx.x) + place % WIDTH;
      if (row < (ROWS > 1 ? M : 1) && column < first_output(blockIdx.x + 1))
        visit(i, row, column, place % WIDTH);
    }
  }

  __forceinline__ void read_biases() {
    each([&](int i, u32, Index column, u32) { read_bias(a, column, biases[i]); });
  }

  __forceinline__ void read_addends() {
    each([&](int i, u32 row, Index column, u32) { read_addend(a, row, column, addends[i]); });
  }

  // `product(tile, row, weight_row)` gives an input row times a row of one of the block's tiles.
  template <class Product>
  __forceinline__ void finish(Product product) {
    each([&](int i, u32 row, Index column, u32 place) {
      const u32 tile = place / TILE_OUTPUTS, output = place % TILE_OUTPUTS;
      float result[1] = {product(tile, row, output) + biases[i][0]};
#if GATED
      const float x = result[0], y = product(tile, row, output + 8);
      result[0] = GATING;
#endif
      result[0] += addends[i][0];
      write(a, row, column, result);
    });
  }
};

// As `await_inputs`, but the next kernel does not start yet.
__forceinline__ void await_only() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
