#pragma once

#include "calls/host.h"

namespace rollmesh::algorithms {

// Runs the calls of every algorithm on a worker, until its job ends.
void serve(control::Worker& worker, calls::Platform platform);

}  // namespace rollmesh::algorithms
