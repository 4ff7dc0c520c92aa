// The bridge's table of functions.
#include "mlx/bridge.hpp"

#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <map>

static const std::map<DType, mx::Dtype> &dtypes() {
  static const std::map<DType, mx::Dtype> all = {
      {BOOL, mx::bool_}, {U8, mx::uint8},    {I8, mx::int8},       {U16, mx::uint16},
      {I16, mx::int16},  {U32, mx::uint32},  {I32, mx::int32},     {U64, mx::uint64},
      {I64, mx::int64},  {F16, mx::float16}, {BF16, mx::bfloat16}, {F32, mx::float32},
      {F64, mx::float64}};
  return all;
}

mx::Dtype mlx_dtype(DType dtype) { return dtypes().at(dtype); }

// The default device is the whole process's, and Python's MLX may share it: name the stream always.
mx::Stream mlx_stream(int device) {
  if (device == MLX_AS_METAL) {
    static const mx::Stream stand_in = mx::new_stream(mx::Device::cpu);
    return stand_in;
  }
  return mx::default_stream(device == MLX_CPU ? mx::Device(mx::Device::cpu)
                                              : mx::Device(mx::Device::gpu, std::max(device, 0)));
}

// Winograd's convolution on Metal loses digits as well, and spreads a NaN over its tile.
mx::config::ScopedUpdate mlx_precision(bool tf32) {
  return mx::config::scoped_update({{"MLX_ENABLE_TF32", tf32}, {"MLX_CONV_WINOGRAD", tf32}});
}

mx::array mlx_copy_of(const void *data, const mx::Shape &shape, mx::Dtype dtype, size_t bytes) {
  mx::array copy(mx::allocator::malloc(bytes), shape, dtype);
  if (bytes) std::memcpy(copy.data<char>(), data, bytes);
  return copy;
}

mx::array mlx_view_of(const mx::array &whole, size_t offset, const mx::Shape &shape,
                      mx::Dtype dtype) {
  mx::array view(mx::allocator::Data(mx::allocator::Buffer(nullptr), nullptr), shape, dtype);
  view.copy_shared_buffer(whole, view.strides(), view.flags(), view.size(),
                          static_cast<int64_t>(offset / dtype.size()));
  return view;
}

namespace {

// By address, downwards. The back end counts this memory itself.
auto &allocations = *new std::map<char *, mx::array, std::greater<>>;
std::atomic<size_t> allocated_bytes;

const char *allocate(size_t bytes, void **out_data) {
  return guarded([&] {
    mx::array whole(mx::allocator::malloc(std::max<size_t>(bytes, 1)), {1}, mx::uint8);
    allocations.emplace(whole.data<char>(), whole);
    allocated_bytes += whole.buffer_size();
    *out_data = whole.data<char>();
  });
}

void deallocate(void *data) {
  allocated_bytes -= allocations.extract(static_cast<char *>(data)).mapped().buffer_size();
}

mx::array wrap(void *data, const mx::Shape &shape, mx::Dtype dtype, size_t bytes) {
  auto below = allocations.lower_bound(static_cast<char *>(data));
  if (below == allocations.end()) return platform::wrap(data, shape, dtype, bytes);
  size_t offset = static_cast<char *>(data) - below->first;
  return offset < below->second.buffer_size() ? mlx_view_of(below->second, offset, shape, dtype)
                                              : platform::wrap(data, shape, dtype, bytes);
}

// MLX has loaded its kernels from beside its library by then, or has thrown.
const char *open_metal(MlxGpu *out_gpu) {
  return guarded([&] {
    static std::string path;
    const auto &info = mx::device_info(mx::Device::gpu);
    Dl_info library = {};
    dladdr(mx::version(), &library);
    path = library.dli_fname ? library.dli_fname : "";
    path.resize(path.rfind('/') + 1);
    path += "mlx.metallib";
    *out_gpu = {std::get<std::string>(info.at("device_name")).c_str(), path.c_str(),
                std::get<size_t>(info.at("max_recommended_working_set_size"))};
  });
}

template <auto make>
const char *array_from(auto *data, DType dtype, const MlxInts *shape, MlxArray **out_array) {
  return guarded([&] {
    size_t bytes = mlx_dtype(dtype).size();
    for (int i = 0; i < shape->count; i++) bytes *= shape->items[i];
    *out_array = new MlxArray{make(data, list_of<mx::Shape>(*shape), mlx_dtype(dtype), bytes)};
  });
}

std::vector<mx::array> values(MlxArray *const *arrays, int count) {
  std::vector<mx::array> all;
  all.reserve(count);
  for (int i = 0; i < count; i++) all.push_back(arrays[i]->value);
  return all;
}

const char *verify() {
  return guarded([] {
    std::string found = mx::version();
    if (found != MLX_PINNED_VERSION)
      throw std::runtime_error("MLX is " + found + ", not " MLX_PINNED_VERSION);
    platform::verify();
  });
}

const char *start(size_t cache_limit) {
  return guarded([&] {
    // Left on, it throws once a server has seen enough different shapes.
    mx::config::update("MLX_ENABLE_CACHE_THRASHING_CHECK", 0);
    mx::set_cache_limit(cache_limit);
  });
}

const char *apply(const MlxCall *call, MlxArray **out_array) {
  return guarded(
      [&] { *out_array = new MlxArray{mlx_apply(*call, values(call->in, call->count))}; });
}

const char *alias(MlxArray *array, MlxArray **out_array) {
  return guarded([&] { *out_array = new MlxArray{*array}; });
}

MlxType describe(MlxArray *array) {
  MlxType type = {DTYPE_NONE, array->value.nbytes()};
  for (const auto &[ours, theirs] : dtypes())
    if (theirs == array->value.dtype()) type.dtype = ours;
  return type;
}

const char *synchronize(int device) {
  return guarded([&] { mx::synchronize(mlx_stream(device)); });
}

const char *evaluate(MlxArray *const *arrays, int count, bool tf32) {
  return guarded([&] {
    auto precision = mlx_precision(tf32);
    mx::eval(values(arrays, count));
  });
}

const char *read_int64(MlxArray *scalar, int64_t *out_value) {
  return guarded([&] { *out_value = scalar->value.item<int64_t>(); });
}

const char *capture(const char *path) {
  return guarded([&] { path ? mx::metal::start_capture(path) : mx::metal::stop_capture(); });
}

MlxMemory memory() {
  MlxMemory memory = {};
  guarded([&] {
    auto own = [ours = allocated_bytes.load()](size_t all) { return all - std::min(all, ours); };
    memory = {own(mx::get_active_memory()), own(mx::get_peak_memory()), mx::get_cache_memory()};
  });
  return memory;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const MlxBridge ort_mlx_bridge = {
    .verify = verify,
    .start = start,
    .open_metal = open_metal,
    .wire = [](size_t limit) { return guarded([&] { mx::set_wired_limit(limit); }); },
    .capture = capture,
    .allocate = allocate,
    .deallocate = deallocate,
    .wrap = array_from<wrap>,
    .literal = array_from<mlx_copy_of>,
    .apply = apply,
    .alias = alias,
    .release = [](MlxArray *array) { delete array; },
    .describe = describe,
    .evaluate = evaluate,
    .synchronize = synchronize,
    .read_int64 = read_int64,
    .data = [](MlxArray *array) { return platform::data(array->value); },
    .memory = memory,
    .clear_cache = [] { guarded(mx::clear_cache); },
};
