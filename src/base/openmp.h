#pragma once

namespace rollmesh {

// Shuts down the calling thread's OpenMP thread pool, if it has one. The pool restarts at that
// thread's next parallel region.
//
// GNU libgomp stops spin-waiting once a process has more OpenMP threads than cores, and it counts
// sleeping threads too. An idle pool would thus make a worker's threads sleep and wake for every
// kernel, about 500 times per token.
void release_idle_threads();

}  // namespace rollmesh
