#pragma once

#include <map>
#include <string>

namespace rollmesh::comm {

// What decides the transports that a process may use.
struct Transports {
  bool is_one_host = true;  // all members of the job share one network namespace
  bool shares_memory = true;
};

// The values to put over those that UCX reads from the environment, by name without `UCX_`.
//
// A cluster's profile sets variables for MPI on its fast network, and a job inherits them wherever
// it runs. They may add transports and tune them, but TCP on the job's interface always remains.
std::map<std::string, std::string> choose_ucx_settings(const std::string& interface,
                                                       Transports transports);

}  // namespace rollmesh::comm
