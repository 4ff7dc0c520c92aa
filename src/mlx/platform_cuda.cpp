// The bridge to MLX's CUDA build. Recording reads private fields of its command encoder, which is
// why the version is pinned and this file is compiled with -fno-access-control and NDEBUG.
#include <unordered_set>

#include "mlx/backend/cuda/cuda.h"
#include "mlx/backend/cuda/device.h"
#include "mlx/bridge.hpp"
#include "mlx/primitives.h"

struct MlxRecording {
  std::vector<mx::array> arrays;  // held, so that none is freed or donated
  std::vector<std::shared_ptr<mx::array::Data>> workspaces;
  std::vector<cudaGraphNode_t> from, to;
};

namespace platform {

void verify() {
  if (!mx::cu::is_available()) throw std::runtime_error("the installed MLX is not the CUDA build");
}

// Device -1 keeps MLX from moving or freeing the memory.
mx::array wrap(void *data, const mx::Shape &shape, mx::Dtype dtype, size_t bytes) {
  auto forget = [](mx::allocator::Buffer buffer) {
    delete static_cast<mx::cu::CudaBuffer *>(buffer.ptr());
  };
  mx::allocator::Buffer buffer(new mx::cu::CudaBuffer{data, bytes, -1});
  return mx::array(mx::allocator::Data(buffer, forget), shape, dtype);
}

// Not array::data, which would move the buffer to managed memory.
void *data(mx::array &array) { return mx::gpu_ptr<void>(array); }

// Adds each primitive's kernels to the encoder's graph, and commits nothing.
static void encode(const mx::array &array, std::unordered_set<uintptr_t> &seen,
                   MlxRecording &recording) {
  if (!seen.insert(array.id()).second) return;
  recording.arrays.push_back(array);
  if (!array.has_primitive()) return;
  for (const auto &sibling : array.siblings()) {
    seen.insert(sibling.id());
    recording.arrays.push_back(sibling);
  }
  for (const auto &input : array.inputs()) encode(input, seen, recording);
  auto outputs = array.outputs();
  array.primitive().eval_gpu(array.inputs(), outputs);
  for (auto &output : outputs) output.set_status(mx::array::Status::evaluated);
}

void record(const std::vector<mx::array> &arrays, mx::Stream stream, MlxGraph &graph) {
  auto &encoder = mx::cu::get_command_encoder(stream);
  encoder.device().make_current();
  encoder.synchronize();
  auto recording = std::make_unique<MlxRecording>();
  std::unordered_set<uintptr_t> seen;
  try {
    for (const auto &array : arrays) encode(array, seen, *recording);
  } catch (...) {
    encoder.synchronize();  // runs what was encoded while its memory is still held
    throw;
  }
  recording->workspaces = std::exchange(encoder.temporaries_, {});
  recording->from = encoder.from_nodes_;
  recording->to = encoder.to_nodes_;
  cudaGraph_t filled = std::exchange(encoder.graph_.handle_, static_cast<cudaGraph_t>(graph.graph));
  encoder.clear_graph_state();
  encoder.node_count_ = 0;
  encoder.bytes_in_graph_ = 0;
  encoder.synchronize();  // its allocations were ordered on its own stream
  graph = {filled, reinterpret_cast<void *const *>(recording->from.data()),
           reinterpret_cast<void *const *>(recording->to.data()), recording->from.size(),
           recording.get()};
  std::ignore = recording.release();
}

void release(MlxRecording *recording) { delete recording; }

}  // namespace platform
