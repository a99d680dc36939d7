#pragma once

#include "cluster/address.h"
#include "cluster/store.h"

// Wraps c10d's TCPStore so that it listens on one address only and makes no DNS queries.
namespace rollmesh::cluster {

// Serves a TCP store. Port 0 picks any free port. The constructor already listens, so no other
// process can take the port after it has been advertised.
class StoreServer {
 public:
  StoreServer(const std::string& address, int port);

  [[nodiscard]] int port() const { return port_; }
  void close() { store_.reset(); }

 private:
  int port_;
  StorePointer store_;
};

StorePointer connect_to_store(const Address& server, Seconds timeout);

}  // namespace rollmesh::cluster
