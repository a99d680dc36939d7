#include "kernels/cpu/variant.h"

namespace rollmesh::kernels::cpu {

// CMake compiles simd/variant.cpp once into each of these namespaces.
namespace portable {
extern const SimdVariant variant;
}
namespace avx2 {
extern const SimdVariant variant;
}
namespace avx512 {
extern const SimdVariant variant;
}
namespace avx512_bf16 {
extern const SimdVariant variant;
}

std::vector<const SimdVariant*> supported_variants() {
  std::vector<const SimdVariant*> variants;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16")) variants.push_back(&avx512_bf16::variant);
    variants.push_back(&avx512::variant);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c")) {
    variants.push_back(&avx2::variant);
  }
#endif
  variants.push_back(&portable::variant);
  return variants;
}

bool has_vnni([[maybe_unused]] const SimdVariant& variant) {
#ifdef __x86_64__
  if (variant.quantized_matmul_vnni == nullptr) return false;
  if (variant.lanes == 16) return __builtin_cpu_supports("avx512vnni");
  return __builtin_cpu_supports("avxvnni");
#else
  return false;
#endif
}

bool bfloat16_is_faster([[maybe_unused]] const SimdVariant& variant) {
#ifdef __x86_64__
  // The bfloat16 dot instruction has twice the throughput of float32 on AMD's cores, but half of it
  // on Intel's.
  return variant.matmul_pairs != nullptr && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace rollmesh::kernels::cpu
