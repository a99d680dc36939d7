#include "kernels/gpu/runtime.h"

#include <c10/util/SmallVector.h>

#include "base/error.h"

namespace rollmesh::kernels::gpu {

const Runtime::LoadedKernel& Runtime::find_kernel(std::string_view kernel, std::string_view tile,
                                                  const std::vector<Argument>& arguments) {
  std::string key = std::string(kernel).append(tile);
  for (const Argument& argument : arguments) {
    key.append(argument.is_aligned ? ";" : ",").append(argument.type);
    if (argument.constant) key += std::to_string(*argument.constant);
  }
  const std::scoped_lock lock(mutex_);
  if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;

  KernelVariant variant = {std::string(kernel), std::string(tile)};
  for (const Argument& argument : arguments) {
    variant.parameters.push_back(
        {argument.name, std::string(argument.type), argument.constant, argument.is_aligned});
  }
  const auto [image, symbol, needs, sizes] = options_.compile(variant);
  if (!driver_) {
    driver_ =
        std::make_unique<Driver>(options_.driver, options_.stream_library, options_.device.index());
  }
  return kernels_[key] = {driver_->load(image, symbol, needs), sizes};
}

void Runtime::launch(std::string_view kernel, std::string_view tile, const MakeGrid& make_grid,
                     const std::vector<Argument>& arguments) {
  const LoadedKernel& loaded = find_kernel(kernel, tile, arguments);
  const Grid grid = make_grid(loaded.tile);
  if (grid.x * grid.y * grid.z == 0) return;
  c10::SmallVector<std::uint64_t, 32> values;
  for (const Argument& argument : arguments) {
    if (argument.is_passed()) values.push_back(argument.bits);
  }
  // Triton appends two pointers to scratch memory, which these kernels do not use.
  values.append(2, 0);
  c10::SmallVector<void*, 32> parameters;
  for (std::uint64_t& value : values) parameters.push_back(&value);
  try {
    driver_->launch(loaded.function, grid, parameters.data());
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(concat("the GPU kernel ", kernel, " did not run: ", error.what()));
  }
}

}  // namespace rollmesh::kernels::gpu
