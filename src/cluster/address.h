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

  // Of a host name or a number, with IPv4 preferred. Nothing if it does not resolve.
  static std::optional<Address> resolve(const std::string& host, int port = 0);
  // Throws InputError if this host has no such network interface.
  static Address of_interface(const std::string& name);

  [[nodiscard]] std::string host() const;  // in numbers
  [[nodiscard]] int port() const;
  [[nodiscard]] bool is_loopback() const;
  // The name of this host's network interface that has the address.
  [[nodiscard]] std::string interface() const;

  [[nodiscard]] const sockaddr* data() const;
  [[nodiscard]] socklen_t size() const;

 private:
  sockaddr_storage storage_ = {};
};

// The port 0 takes any free one. Throws InputError, which names the port, if it cannot be had.
FileDescriptor listen_at(const Address& address);
Address local_address(const FileDescriptor& socket);

// This host's end of a connection to `peer`, if that accepts one within a second.
std::optional<Address> route_to(const Address& peer);

}  // namespace rollmesh::cluster
