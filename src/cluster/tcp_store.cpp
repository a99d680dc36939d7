#include "cluster/tcp_store.h"

#include <c10/util/Logging.h>
#include <resolv.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <mutex>

namespace rollmesh::cluster {
namespace {

// Disables DNS on this thread, and c10d's warnings, while it lives. TCPStore does a reverse lookup
// of each address only to log it, and an unresponsive name server delays that by 10 s. With no name
// server the lookup fails at once, and c10d warns and makes no more lookups.
class WithoutDns {
 public:
  WithoutDns() {
    res_init();
    _res.nscount = 0;
    FLAGS_caffe2_log_level = std::max(log_level_, c10::GLOG_ERROR);
  }
  WithoutDns(const WithoutDns&) = delete;
  WithoutDns& operator=(const WithoutDns&) = delete;
  ~WithoutDns() {
    FLAGS_caffe2_log_level = log_level_;
    res_init();
  }

 private:
  static inline std::mutex log_level_mutex;
  std::scoped_lock<std::mutex> lock_{log_level_mutex};
  int log_level_ = FLAGS_caffe2_log_level;
};

StorePointer open_store(const Address& address, c10d::TCPStoreOptions options) {
  options.port = address.port();
  options.waitWorkers = false;
  const WithoutDns without_dns;
  return c10::make_intrusive<c10d::TCPStore>(address.host(), options);
}

}  // namespace

StoreServer::StoreServer(const std::string& address, int port) {
  const std::optional<Address> resolved = Address::resolve(address, port);
  if (!resolved) throw InputError(concat(address, " does not resolve to an address."));
  FileDescriptor listener = listen_at(*resolved);
  const Address bound = local_address(listener);
  port_ = bound.port();
  store_ = open_store(bound, {.isServer = true, .masterListenFd = listener.release()});
}

StorePointer connect_to_store(const Address& server, Seconds timeout) {
  return open_store(server, {.timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout)});
}

}  // namespace rollmesh::cluster
