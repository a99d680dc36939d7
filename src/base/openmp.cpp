#include "base/openmp.h"

#include <dlfcn.h>

namespace rollmesh {

void release_idle_threads() {
  constexpr int softly = 1;
  // The runtime is whichever torch brings, and may be older than this function.
  static const auto pause =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  if (pause != nullptr) pause(softly);
}

}  // namespace rollmesh
