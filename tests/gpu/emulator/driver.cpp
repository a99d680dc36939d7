// The stand-in for libcuda, which runs kernels in the PTX interpreter.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <optional>
#include <span>
#include <utility>

#include "device.h"
#include "memory.h"
#include "ptx/ptx.h"
#include "stream.h"

namespace rollmesh::pretend {
namespace {

// The values of CUresult, CUfunction_attribute and CUlaunchAttributeID that are used.
constexpr int success = 0;
constexpr int invalid_value = 1;
constexpr int invalid_ptx = 218;
constexpr int not_found = 500;
constexpr int launch_failed = 719;
constexpr int max_dynamic_shared_size_bytes = 8;
constexpr int preferred_shared_memory_carveout = 9;
constexpr int programmatic_stream_serialization = 6;

constexpr uint32_t kibibyte = 1024;

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};
struct LaunchConfig {
  ptx::Dim3 grid;
  ptx::Dim3 block;
  uint32_t shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;
};

// A module has one kernel, so its address serves as the handle of both.
struct Module {
  std::string text;
  std::string name;
  bool waits_first = false;  // for earlier kernels, before any branch or access to memory
  // It is not decoded while kernels do not run, so PTX for any GPU can be loaded then.
  std::optional<ptx::Kernel> kernel;
  uint32_t shared_limit = 48 * kibibyte;
  std::shared_ptr<Module> self;  // keeps the module alive until it is unloaded

  const ptx::Kernel& decoded() {
    if (!kernel) kernel.emplace(text);
    return *kernel;
  }
};

thread_local std::string last_error;

// Runs `action`, and turns an exception from it into the error `code`.
int report(int code, const std::function<void()>& action) {
  try {
    action();
    return success;
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return code;
}

uint32_t largest_shared_bytes() {
  const int capability = opened_capability();
  if (capability == 80) return 163 * kibibyte;
  return (capability == 90 || capability == 100 ? 227 : 99) * kibibyte;
}

void check_launch(const Module& module, ptx::Dim3 grid, ptx::Dim3 block, uint32_t shared_bytes) {
  require_opened();
  const bool is_empty = grid.x == 0 || grid.y == 0 || grid.z == 0;
  TORCH_CHECK(!is_empty && grid.x < (1U << 31U) && grid.y <= 65535 && grid.z <= 65535, module.name,
              " is launched with a grid of ", grid.x, " x ", grid.y, " x ", grid.z);
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  TORCH_CHECK(threads > 0 && threads <= 1024, module.name, " is launched with blocks of ", threads,
              " threads");
  TORCH_CHECK(shared_bytes <= module.shared_limit, module.name, " is launched with ", shared_bytes,
              " bytes of shared memory, but its limit is ", module.shared_limit);
}

bool waits_first(const std::string& text) {
  const size_t wait = text.find("griddepcontrol.wait");
  return std::ranges::all_of(
             std::array{"ld.global", "ld.volatile", "st.global", "atom.", "cp.async", "bra ",
                        "bra.uni"},
             [&](const char* instruction) { return wait <= text.find(instruction); }) &&
         wait != std::string::npos;
}

// Kernels run one after another here, so only this check can find one that starts too early.
void check_attributes(const Module& module, const LaunchConfig& config) {
  for (const auto& [id, value] : std::span(config.attributes, config.attribute_count)) {
    TORCH_CHECK(id == programmatic_stream_serialization, "attribute ", id, " is not emulated");
    TORCH_CHECK(value[0] == 0 || module.waits_first, module.name,
                " may start early, but does not begin by waiting for the kernels before it");
  }
}

std::optional<ptx::Allocation> find_allocation(uint64_t address) {
  const Block* block = find_block(address);
  if (block == nullptr) return std::nullopt;
  return ptx::Allocation{reinterpret_cast<uintptr_t>(block->address()), block->size(),
                         block->host()};
}

Action bind_launch(Module& module, ptx::Dim3 grid, ptx::Dim3 block, uint32_t shared_bytes,
                   void* const* parameters) {
  if (!is_executing()) return [](Entry&) {};
  std::vector<std::string> values;
  for (const size_t size : module.decoded().parameter_sizes())
    values.emplace_back(static_cast<const char*>(parameters[values.size()]), size);
  return [=, loaded = std::weak_ptr(module.self)](Entry& entry) mutable {
    const std::shared_ptr<Module> alive = loaded.lock();
    TORCH_CHECK(alive, "a graph launches ", entry.name, ", whose module was unloaded");
    std::vector<void*> pointers;
    for (std::string& value : values) pointers.push_back(value.data());
    const ptx::Stats stats =
        alive->decoded().launch(grid, block, shared_bytes, pointers.data(), find_allocation);
    for (const auto& [address, moved] : stats.traffic)
      entry.traffic.push_back({address, find_block(address)->size(), moved.loaded, moved.stored});
  };
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage, performance-no-int-to-ptr)
#pragma GCC visibility push(default)
extern "C" {

int cuInit(unsigned /*flags*/) { return success; }

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return success;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return report(invalid_value, [&] { require_opened(static_cast<c10::DeviceIndex>(index)); });
}

// The handle of a GPU's context is its index plus one.
int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = reinterpret_cast<void*>(intptr_t{device} + 1);
  return success;
}

int cuCtxSetCurrent(const void* context) {
  const auto index = static_cast<c10::DeviceIndex>(reinterpret_cast<intptr_t>(context) - 1);
  c10::impl::getDeviceGuardImpl(c10::kPrivateUse1)->setDevice({c10::kPrivateUse1, index});
  return success;
}

// `image` is PTX text, where the real driver is given a cubin.
int cuModuleLoadData(void** handle, const void* image) {
  return report(invalid_ptx, [&] {
    require_opened();
    const auto module = std::make_shared<Module>();
    module->text = static_cast<const char*>(image);
    module->waits_first = waits_first(module->text);
    if (is_executing()) module->decoded();
    module->self = module;
    *handle = module.get();
  });
}

int cuModuleUnload(void* handle) {
  const std::shared_ptr<Module> last = std::move(static_cast<Module*>(handle)->self);
  return success;
}

int cuModuleGetFunction(void** function, void* handle, const char* name) {
  return report(not_found, [&] {
    auto* module = static_cast<Module*>(handle);
    TORCH_CHECK(module->text.find(c10::str(".entry ", name, "(")) != std::string::npos,
                "the module has no kernel named ", name);
    module->name = name;
    *function = module;
  });
}

int cuFuncSetAttribute(void* function, int attribute, int value) {
  return report(invalid_value, [&] {
    if (attribute == preferred_shared_memory_carveout) return;
    auto* module = static_cast<Module*>(function);
    TORCH_CHECK(attribute == max_dynamic_shared_size_bytes, "attribute ", attribute,
                " is not emulated");
    TORCH_CHECK(value >= 0 && std::cmp_less_equal(value, largest_shared_bytes()), module->name,
                " asks for ", value, " bytes of shared memory, but sm_", opened_capability(),
                " has ", largest_shared_bytes());
    module->shared_limit = value;
  });
}

int cuLaunchKernelEx(const void* launch, void* function, void* const* parameters,
                     void* const* extra) {
  const auto* config = static_cast<const LaunchConfig*>(launch);
  Module& module = *static_cast<Module*>(function);
  const int refusal = report(invalid_value, [&] {
    TORCH_CHECK(extra == nullptr, "parameters in `extra` are not emulated");
    check_launch(module, config->grid, config->block, config->shared_bytes);
    check_attributes(module, *config);
  });
  if (refusal != success) return refusal;
  return report(launch_failed, [&] {
    find_stream(reinterpret_cast<intptr_t>(config->stream))
        .submit({.kind = "kernel", .name = module.name},
                bind_launch(module, config->grid, config->block, config->shared_bytes, parameters));
  });
}

// Gives the message of the calling thread's last error, which says more than its code.
int cuGetErrorString(int /*code*/, const char** text) {
  *text = last_error.c_str();
  return success;
}

// A stream's handle is its id, so the default stream's is null, as in CUDA.
int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream) {
  return report(invalid_value, [&] {
    require_opened(static_cast<c10::DeviceIndex>(device));
    *stream = reinterpret_cast<void*>(current_stream_id());
  });
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage, performance-no-int-to-ptr)

}  // namespace rollmesh::pretend
