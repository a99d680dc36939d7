#include "cluster/address.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <cstring>
#include <memory>
#include <set>
#include <vector>

#include "base/error.h"

namespace rollmesh::cluster {
namespace {

struct Interface {
  std::string name;
  Address address;
};

socklen_t size_of(const sockaddr& address) {
  return address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

// Lists the addresses of this host's network interfaces, with the IPv4 ones first.
std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw std::system_error(errno, std::generic_category());
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const sa_family_t family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == family) {
        interfaces.push_back({entry->ifa_name, Address(*entry->ifa_addr)});
      }
    }
  }
  return interfaces;
}

FileDescriptor open_socket(const Address& address) {
  return FileDescriptor(socket(address.data()->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
}

}  // namespace

Address::Address(const sockaddr& address) { std::memcpy(&storage_, &address, size_of(address)); }

std::optional<Address> Address::resolve(const std::string& host, int port) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    if (entry->ai_family == AF_INET) return Address(*entry->ai_addr);
  }
  return Address(*first->ai_addr);
}

Address Address::of_interface(const std::string& name) {
  std::set<std::string> names;
  for (const Interface& interface : list_interfaces()) {
    if (interface.name == name) return interface.address;
    names.insert(interface.name);
  }
  throw InputError(concat("cluster.interface is ", name, ", but this host has ",
                          join({names.begin(), names.end()}), ". Use one of these, or remove it."));
}

std::string Address::host() const {
  std::array<char, NI_MAXHOST> text = {};
  getnameinfo(data(), size(), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

// The port has the same offset in sockaddr_in and sockaddr_in6, so one cast serves both.
int Address::port() const { return ntohs(reinterpret_cast<const sockaddr_in*>(data())->sin_port); }

bool Address::is_loopback() const { return host().starts_with("127.") || host() == "::1"; }

std::string Address::interface() const {
  for (const auto& [name, address] : list_interfaces()) {
    if (address.host() == host() || (address.is_loopback() && is_loopback())) return name;
  }
  throw InputError(concat("no network interface of this host has the address ", host(),
                          ". Name the one to use in cluster.interface."));
}

const sockaddr* Address::data() const { return reinterpret_cast<const sockaddr*>(&storage_); }

socklen_t Address::size() const { return size_of(*data()); }

FileDescriptor listen_at(const Address& address) {
  FileDescriptor listener = open_socket(address);
  // SO_REUSEADDR lets a restarted job bind the port while its old connections are in TIME_WAIT.
  const int enabled = 1;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &enabled, sizeof enabled);
  if (bind(listener.get(), address.data(), address.size()) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    const std::string cause = std::generic_category().message(errno);
    throw InputError(
        concat("cannot listen on port ", address.port(), " of ", address.host(), ": ", cause, "."));
  }
  return listener;
}

Address local_address(const FileDescriptor& socket) {
  sockaddr_storage storage = {};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  getsockname(socket.get(), address, &size);
  return Address(*address);
}

std::optional<Address> route_to(const Address& peer) {
  const FileDescriptor probe = open_socket(peer);
  const timeval timeout = {.tv_sec = 1};
  setsockopt(probe.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
  if (connect(probe.get(), peer.data(), peer.size()) != 0) return {};
  return local_address(probe);
}

}  // namespace rollmesh::cluster
