// What the CPU and Metal bridges have in common: their arrays lie in host memory.
#include "mlx/bridge.hpp"

namespace platform {

void verify() {}

void *data(mx::array &array) { return array.data<char>(); }

}  // namespace platform
