#pragma once

namespace rollmesh {

// Ends the calling thread's OpenMP threads, if it has any. They start again when it needs them.
//
// GNU's runtime counts even those that sleep. With more than the machine has cores, a worker's own
// stop spinning, and then sleep and are woken for each kernel: 500 times for each token.
void release_idle_threads();

}  // namespace rollmesh
