#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>

#include "base/file_descriptor.h"

namespace rollmesh::cluster {

// An IPv4 or IPv6 address and a port.
class Address {
 public:
  explicit Address(const sockaddr& address);

  // Resolves a host name or a numeric address, preferring IPv4. Returns nullopt on failure.
  static std::optional<Address> resolve(const std::string& host, int port = 0);
  // Returns the address of a local network interface such as "eth0", preferring IPv4. Throws
  // InputError if this host has no such interface.
  static Address of_interface(const std::string& name);

  [[nodiscard]] std::string host() const;  // numeric, such as "10.0.0.7"
  [[nodiscard]] int port() const;
  [[nodiscard]] bool is_loopback() const;
  // Returns the name of the local network interface that has this address. Throws InputError if
  // there is none.
  [[nodiscard]] std::string interface() const;

  [[nodiscard]] const sockaddr* data() const;
  [[nodiscard]] socklen_t size() const;

 private:
  sockaddr_storage storage_ = {};
};

// Opens a listening TCP socket. Port 0 picks any free port. Throws an InputError that names the
// port if the socket cannot be bound.
FileDescriptor listen_at(const Address& address);
Address local_address(const FileDescriptor& socket);

// Finds the local address through which this host reaches `peer`, by opening a TCP connection.
// Returns nullopt unless `peer` accepts the connection within a second.
std::optional<Address> route_to(const Address& peer);

}  // namespace rollmesh::cluster
