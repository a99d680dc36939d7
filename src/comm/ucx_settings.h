#pragma once

#include <map>
#include <string>

namespace rollmesh::comm {

// The facts about a job that decide which UCX transports a process may use.
struct TransportOptions {
  bool is_one_host = true;    // whether all members of the job share one network namespace
  bool shares_memory = true;  // whether the shared-memory transports are allowed
};

// Returns the settings that override UCX's environment variables, named without the `UCX_` prefix.
//
// Clusters often set these variables for MPI on their fast network, and a job inherits them even on
// hosts without that network. The variables may add and tune transports, but the overrides always
// keep TCP on the job's interface available.
std::map<std::string, std::string> choose_ucx_settings(const std::string& interface,
                                                       TransportOptions options);

}  // namespace rollmesh::comm
