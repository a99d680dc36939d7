#include "kernels/gpu/driver.h"

#include <dlfcn.h>

#include <array>

#include "base/error.h"

namespace rollmesh::kernels::gpu {
namespace {

// CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES. Without it, a kernel gets at most 48 KB.
constexpr int max_shared_bytes_attribute = 8;
// Drivers before CUDA 12.3 cannot capture an overlapping launch in a graph.
constexpr int first_version_to_overlap = 12030;

}  // namespace

// CUlaunchConfig.
struct Driver::LaunchConfig {
  // A CUlaunchAttribute that turns on CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
  struct Overlap {
    int id = 6;
    alignas(8) std::array<int, 16> value = {1};
  };

  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void* stream;
  Overlap* attributes;
  unsigned attribute_count;
};

template <class... Parameters>
Driver::Entry<Parameters...>::Entry(const std::string& library, const char* name) : name(name) {
  // The library stays open for the life of the process, as it does for torch.
  void* handle = dlopen(library.c_str(), RTLD_LAZY);
  void* symbol = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (symbol == nullptr) throw std::runtime_error(dlerror());
  function = reinterpret_cast<decltype(function)>(symbol);
}

template <class... Parameters, class... Arguments>
void Driver::call(const Entry<Parameters...>& entry, Arguments... arguments) const {
  const int status = entry.function(static_cast<Parameters>(arguments)...);
  if (status == 0) return;
  const char* description = nullptr;
  describe_error_.function(status, &description);
  throw std::runtime_error(concat(entry.name, " failed with error ", status, ": ",
                                  description != nullptr ? description : "unknown"));
}

Driver::Driver(const std::string& driver_library, const std::string& stream_library, int device)
    : describe_error_(driver_library, "cuGetErrorString"),
      set_context_(driver_library, "cuCtxSetCurrent"),
      load_module_(driver_library, "cuModuleLoadData"),
      unload_module_(driver_library, "cuModuleUnload"),
      find_function_(driver_library, "cuModuleGetFunction"),
      set_attribute_(driver_library, "cuFuncSetAttribute"),
      launch_(driver_library, "cuLaunchKernelEx"),
      find_stream_(stream_library, "aoti_torch_get_current_cuda_stream"),
      device_(device) {
  int handle = 0;
  call(Entry<unsigned>(driver_library, "cuInit"), 0);
  call(Entry<int*>(driver_library, "cuDriverGetVersion"), &version_);
  call(Entry<int*, int>(driver_library, "cuDeviceGet"), &handle, device);
  call(Entry<void**, int>(driver_library, "cuDevicePrimaryCtxRetain"), &context_, handle);
}

Driver::Function Driver::load(const std::string& image, const std::string& symbol,
                              BlockNeeds needs) const {
  void* module = nullptr;
  call(set_context_, context_);
  call(load_module_, &module, image.c_str());
  Function function = {{module, unload_module_.function}, nullptr, needs};
  call(find_function_, &function.handle, module, symbol.c_str());
  call(set_attribute_, function.handle, max_shared_bytes_attribute, needs.shared_bytes);
  return function;
}

void Driver::launch(const Function& function, Grid grid, void** parameters) const {
  void* stream = nullptr;
  call(find_stream_, device_, &stream);
  // A thread has no context until it has called CUDA's runtime, which this one may not have done.
  call(set_context_, context_);
  const auto [threads, shared_bytes, overlaps] = function.needs;
  const auto narrow = [](int64_t value) { return static_cast<unsigned>(value); };
  LaunchConfig::Overlap overlap;
  const LaunchConfig config = {
      .grid = {narrow(grid.x), narrow(grid.y), narrow(grid.z)},
      .block = {narrow(threads), 1, 1},
      .shared_bytes = narrow(shared_bytes),
      .stream = stream,
      .attributes = &overlap,
      .attribute_count = overlaps && version_ >= first_version_to_overlap ? 1U : 0U};
  call(launch_, &config, function.handle, parameters, nullptr);
}

}  // namespace rollmesh::kernels::gpu
