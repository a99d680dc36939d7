#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <unordered_map>

#include "kernels/gpu/argument.h"
#include "kernels/gpu/driver.h"
#include "kernels/kernels.h"

namespace rollmesh::kernels::gpu {

// Everything that the machine code of a Triton kernel depends on, apart from the GPU.
struct KernelVariant {
  struct Parameter {
    std::string name;
    std::string type;
    std::optional<int64_t> value;  // of a "constexpr"
    bool is_aligned = false;
  };

  std::string kernel;  // "module.function" in python/rollmesh/kernels
  std::string tile;    // a name in python/rollmesh/kernels/tiles.py
  std::vector<Parameter> parameters;
};

// A kernel's tile sizes, by the names of its parameters.
using Tile = std::map<std::string, int64_t>;

struct KernelBinary {
  std::string image;  // a cubin, or PTX
  std::string symbol;
  BlockNeeds needs;
  Tile tile;
};

// Launches Triton kernels on one GPU. Each variant of a kernel is compiled at its first launch, and
// later launches do not call Python.
class Runtime {
 public:
  struct Options {
    at::Device device;
    int64_t capability = 0;  // such as 90 for an H100
    std::string driver;
    std::string stream_library;
    std::function<KernelBinary(const KernelVariant&)> compile;
    GraphCapture capture;
  };
  using MakeGrid = std::function<Grid(const Tile&)>;

  // Opens no library yet, so it succeeds on a GPU that cannot run the kernels.
  explicit Runtime(Options options) : options_(std::move(options)) {}

  [[nodiscard]] const Options& options() const { return options_; }
  // What `self_check` found, once it has run.
  std::optional<std::string>& check_result() { return check_result_; }
  // Whether the job has GPUs of several generations, whose tensor cores may round differently.
  [[nodiscard]] bool mixes_generations() const { return mixes_generations_; }
  void set_mixes_generations(bool value) { mixes_generations_ = value; }

  // Queues a kernel on torch's current stream, unless its grid is empty. The arguments are the
  // kernel's parameters in order, without the tile sizes, which come last.
  void launch(std::string_view kernel, std::string_view tile, const MakeGrid& make_grid,
              const std::vector<Argument>& arguments);
  void launch(std::string_view kernel, std::string_view tile, Grid grid,
              const std::vector<Argument>& arguments) {
    launch(kernel, tile, [grid](const Tile&) { return grid; }, arguments);
  }

 private:
  struct LoadedKernel {
    Driver::Function function;
    Tile tile;
  };

  const LoadedKernel& find_kernel(std::string_view kernel, std::string_view tile,
                                  const std::vector<Argument>& arguments);

  Options options_;
  std::optional<std::string> check_result_;
  bool mixes_generations_ = false;
  std::mutex mutex_;  // guards the opening of the driver, and `kernels_`
  std::unique_ptr<Driver> driver_;
  std::unordered_map<std::string, LoadedKernel> kernels_;  // by variant
};

}  // namespace rollmesh::kernels::gpu
