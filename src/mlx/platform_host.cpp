// What the CPU and Metal bridges have in common: their arrays lie in host memory, and they record
// no graphs.
#include "mlx/bridge.hpp"

namespace platform {

void verify() {}

void *data(mx::array &array) { return array.data<char>(); }

void record(const std::vector<mx::array> & /*arrays*/, mx::Stream /*stream*/,
            MlxGraph & /*graph*/) {
  throw std::runtime_error("only CUDA records graphs");
}

void release(MlxRecording * /*recording*/) {}

}  // namespace platform
