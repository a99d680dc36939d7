#pragma once

#include "calls/host.h"

namespace rollmesh::algorithms {

// Runs the calls of every algorithm on a worker, and any `more`, until its job ends.
void serve(control::Worker& worker, calls::Platform platform,
           const std::function<control::Calls(calls::Host&)>& more = {});

}  // namespace rollmesh::algorithms
