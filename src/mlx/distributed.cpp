// The bridge's table for groups of processes.
#include <cstring>
#include <iostream>

#include "mlx/bridge.hpp"
#include "mlx/engines.h"

namespace dist = mx::distributed;

#ifndef __APPLE__
// Our copy of MLX's CPU build writes here in place of std::cerr.
__attribute__((visibility("default")))
std::ostream ort_mlx_log(std::getenv("MLX_RING_VERBOSE") ? std::cerr.rdbuf() : nullptr);
#endif

namespace {

dist::Group &group_at(void *handle) { return *static_cast<dist::Group *>(handle); }

Membership membership(const dist::Group &group) {
  return {new dist::Group(group), group.rank(), group.size()};
}

// Narrow types travel widened: halves would be rounded at each rank, and MPI has no sum of bools.
mx::array sum(const mx::array &x, const dist::Group &group, mx::Stream stream) {
  mx::Dtype wide = mx::issubdtype(x.dtype(), mx::floating) ? mx::float32 : mx::int32;
  if (x.itemsize() >= wide.size()) wide = x.dtype();
  return mx::astype(dist::all_sum(mx::astype(x, wide, stream), group, stream), x.dtype(), stream);
}

// Extremes are taken here, as the engines' own keep or lose a NaN by which rank holds it.
mx::array result_of(const Move &move, const void *data, const dist::Group &group,
                    mx::Stream stream) {
  mx::Dtype dtype = mlx_dtype(move.dtype);
  mx::Shape row = {1, move.count};
  if (move.kind == MOVE_RECEIVE) return dist::recv(row, dtype, move.peer, group, stream);
  mx::array x = mlx_copy_of(data, row, dtype, size_t{dtype.size()} * move.count);
  if (move.kind == MOVE_SEND) return dist::send(x, move.peer, group, stream);
  if (move.kind == MOVE_SUM) return sum(x, group, stream);
  mx::array rows = dist::all_gather(x, group, stream);
  if (move.kind == MOVE_GATHER) return rows;
  return move.kind == MOVE_MAX ? mx::max(rows, 0, false, stream) : mx::min(rows, 0, false, stream);
}

const char *move(void *group, const Move *move, void *io_data) {
  return guarded([&] {
    // A stream of its own, so that a peer that stalls holds up no other work.
    static const mx::Stream stream = mx::new_stream(mx::Device::cpu);
    mx::array result = result_of(*move, io_data, group_at(group), stream);
    mx::async_eval({result});
    mx::synchronize(stream);
    result.wait();
    if (move->kind != MOVE_SEND) std::memcpy(io_data, result.data<char>(), result.nbytes());
  });
}

const char *is_available(const char *backend, bool *out_available) {
  return guarded([&] { *out_available = dist::is_available(backend); });
}

const char *join(const char *backend, Membership *out_group) {
  return guarded([&] { *out_group = membership(dist::init(true, backend)); });
}

const char *split(void *group, int color, int key, Membership *out_group) {
  return guarded([&] { *out_group = membership(group_at(group).split(color, key)); });
}

void leave(void *world) {
  delete &group_at(world);
  guarded(dist::clear_backends);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const MlxEngines ort_mlx_engines = {
    .is_available = is_available,
    .join = join,
    .split = split,
    .release = [](void *group) { delete &group_at(group); },
    .leave = leave,
    .move = move,
};
