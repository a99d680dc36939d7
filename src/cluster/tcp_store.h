#pragma once

#include "cluster/address.h"
#include "cluster/store.h"

// c10d's TCPStore, without its habits of listening on every address and of asking DNS for names.
namespace rollmesh::cluster {

// Serves a store. It listens from the moment that it exists, so its port is safe to advertise.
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
