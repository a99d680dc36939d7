#include "comm/ucx_settings.h"

#include <cstdlib>
#include <sstream>

namespace rollmesh::comm {
namespace {

std::string read_variable(const std::string& name, const std::string& fallback) {
  const char* value = std::getenv(("UCX_" + name).c_str());
  return value != nullptr && *value != '\0' ? value : fallback;
}

// UCX's lists are `all`, the allowed entries, or `^` and the excluded ones.
std::string allowing(const std::string& entry, const std::string& list) {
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
                                                       Transports transports) {
  std::map<std::string, std::string> settings = {
      {"NET_DEVICES", allowing(interface, read_variable("NET_DEVICES", interface))},
      {"TLS", allowing("tcp", read_variable("TLS", "all"))},
      {"SOCKADDR_TLS_PRIORITY", allowing("tcp", read_variable("SOCKADDR_TLS_PRIORITY", "rdmacm"))},
      // The usual choices, get_zcopy and put_zcopy, leave large messages no protocol without RDMA.
      {"RNDV_SCHEME", "auto"},
      // Without it, a host whose address is on a bridge has no device.
      {"TCP_BRIDGE_ENABLE", "y"},
      // Without it, asking to hear of dead peers rules out shared memory.
      {"MM_ERROR_HANDLING", read_variable("MM_ERROR_HANDLING", "y")},
      // Three times as fast as the usual 8k. All members must agree on them.
      {"TCP_TX_SEG_SIZE", "1m"},
      {"TCP_RX_SEG_SIZE", "1m"}};
  if (transports.is_one_host) {
    // These describe the network between hosts.
    settings["NET_DEVICES"] = interface;
    settings["SOCKADDR_TLS_PRIORITY"] = "tcp";
    settings["TCP_AF_PRIO"] = "inet,inet6";
    settings["TCP_PORT_RANGE"] = "0";
    settings["WARN_INVALID_CONFIG"] = "n";
  }
  if (!transports.shares_memory) settings["SHM_DEVICES"] = "";
  return settings;
}

}  // namespace rollmesh::comm
