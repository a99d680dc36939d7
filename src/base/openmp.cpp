#include "base/openmp.h"

#include <dlfcn.h>

namespace rollmesh {

void release_idle_threads() {
  constexpr int omp_pause_soft = 1;
  // The function is looked up at run time, because the OpenMP runtime that torch bundles may be too
  // old to have it.
  static const auto pause =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  if (pause != nullptr) pause(omp_pause_soft);
}

}  // namespace rollmesh
