#pragma once

#include <memory>
#include <string>

#include "base/integers.h"

namespace rollmesh::kernels::gpu {

// The number of thread blocks along each axis of a launch.
struct Grid {
  int64_t x = 1;
  int64_t y = 1;
  int64_t z = 1;
};

// What each thread block of a kernel needs.
struct BlockNeeds {
  int64_t threads = 0;
  int64_t shared_bytes = 0;
  // Whether the kernel waits for earlier kernels by itself, so that it may start before they end.
  bool overlaps = false;
};

// Loads and launches compiled kernels through CUDA's driver API. The libraries are opened at run
// time, so the engine builds and runs where CUDA is not installed.
class Driver {
 public:
  // A loaded kernel. It must not outlive its driver.
  struct Function {
    std::shared_ptr<void> module;
    void* handle = nullptr;
    BlockNeeds needs;
  };

  // `stream_library` is the library of torch's that knows the current stream.
  Driver(const std::string& driver_library, const std::string& stream_library, int device);

  [[nodiscard]] Function load(const std::string& image, const std::string& symbol,
                              BlockNeeds needs) const;
  // Queues the kernel on torch's current stream. `parameters` points to each argument's value.
  void launch(const Function& function, Grid grid, void** parameters) const;

 private:
  struct LaunchConfig;

  // One function of a library, which returns 0 on success.
  template <class... Parameters>
  struct Entry {
    Entry(const std::string& library, const char* name);

    const char* name;
    int (*function)(Parameters...);
  };

  // Throws std::runtime_error, with the driver's description, unless the call succeeds.
  template <class... Parameters, class... Arguments>
  void call(const Entry<Parameters...>& entry, Arguments... arguments) const;

  Entry<int, const char**> describe_error_;
  Entry<void*> set_context_;
  Entry<void**, const void*> load_module_;
  Entry<void*> unload_module_;
  Entry<void**, void*, const char*> find_function_;
  Entry<void*, int, int> set_attribute_;
  Entry<const LaunchConfig*, void*, void**, void**> launch_;
  Entry<std::int32_t, void**> find_stream_;
  int device_;
  int version_ = 0;
  void* context_ = nullptr;  // the device's primary context, which torch uses too
};

}  // namespace rollmesh::kernels::gpu
