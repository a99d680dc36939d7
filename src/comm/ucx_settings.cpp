#include "comm/ucx_settings.h"

#include <cstdlib>
#include <sstream>

namespace rollmesh::comm {
namespace {

std::string read_variable(const std::string& name, const std::string& fallback) {
  const char* value = std::getenv(("UCX_" + name).c_str());
  return value != nullptr && *value != '\0' ? value : fallback;
}

// Returns the UCX list `list`, changed so that it allows `entry`. Such a list is `all`, or the
// allowed entries, or `^` followed by the excluded entries.
std::string allow_entry(const std::string& entry, const std::string& list) {
  if (list == "all") return list;
  const bool excludes = list.starts_with('^');
  std::string others;
  std::istringstream entries(list.substr(excludes ? 1 : 0));
  for (std::string each; std::getline(entries, each, ',');) {
    if (each != entry) others += each + ",";
  }
  if (!excludes) return others + entry;
  return others.empty() ? "all" : "^" + others.substr(0, others.size() - 1);
}

}  // namespace

std::map<std::string, std::string> choose_ucx_settings(const std::string& interface,
                                                       TransportOptions options) {
  std::map<std::string, std::string> settings = {
      {"NET_DEVICES", allow_entry(interface, read_variable("NET_DEVICES", interface))},
      {"TLS", allow_entry("tcp", read_variable("TLS", "all"))},
      {"SOCKADDR_TLS_PRIORITY",
       allow_entry("tcp", read_variable("SOCKADDR_TLS_PRIORITY", "rdmacm"))},
      // Clusters often set get_zcopy or put_zcopy, with which large messages fail without RDMA.
      {"RNDV_SCHEME", "auto"},
      // Lets UCX use a bridge interface, which it would otherwise ignore.
      {"TCP_BRIDGE_ENABLE", "y"},
      // UCX would otherwise disable shared memory for endpoints that detect peer failures.
      {"MM_ERROR_HANDLING", read_variable("MM_ERROR_HANDLING", "y")},
      // 1 MiB segments make TCP three times as fast as the default of 8 KiB. All members must use
      // the same sizes.
      {"TCP_TX_SEG_SIZE", "1m"},
      {"TCP_RX_SEG_SIZE", "1m"}};
  if (options.is_one_host) {
    // A single-host job overrides the variables that describe the network between hosts.
    settings["NET_DEVICES"] = interface;
    settings["SOCKADDR_TLS_PRIORITY"] = "tcp";
    settings["TCP_AF_PRIO"] = "inet,inet6";
    settings["TCP_PORT_RANGE"] = "0";
    settings["WARN_INVALID_CONFIG"] = "n";
  } else {
    // By default, connecting to a host that is out of reach blocks all of a member's messages and
    // heartbeats, for the two minutes until TCP gives up.
    settings["TCP_CONN_NB"] = "y";
  }
  if (!options.shares_memory) settings["SHM_DEVICES"] = "";
  return settings;
}

}  // namespace rollmesh::comm
