#pragma once

#include <ucp/api/ucp.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "cluster/address.h"
#include "comm/buffer_pool.h"
#include "comm/ucx_settings.h"

namespace rollmesh::comm {

// Connections that carry packets in order, over whatever UCX finds fastest: shared memory, RDMA or
// TCP. It is for one thread at a time, and does nothing between calls.
class UcxTransport {
 public:
  // Tensors that `BufferPool::is_packed`. They arrive as bytes.
  using Packet = std::vector<at::Tensor>;
  using ConnectionId = int64_t;

  struct Event {
    ConnectionId connection;
    Packet packet;  // empty if the connection has broken, which is its last event
  };

  // The bytes that a part is meant for, or an undefined tensor.
  using FindPlace = std::function<at::Tensor(ConnectionId, std::size_t place)>;

  // Listens on a free port of that address.
  explicit UcxTransport(const cluster::Address& address, FindPlace find_place = {},
                        Transports transports = {});
  UcxTransport(const UcxTransport&) = delete;
  UcxTransport& operator=(const UcxTransport&) = delete;
  ~UcxTransport();

  [[nodiscard]] int port() const;
  [[nodiscard]] const BufferPool& buffers() const { return buffers_; }
  ConnectionId connect(const cluster::Address& peer);
  // An accepted connection may send one short packet of one part. It breaks if it sends more
  // before it is trusted, so that a stranger can make this process allocate nothing.
  void trust(ConnectionId id);
  void close(ConnectionId id);

  // Returns whether it is done. If not, it needs `progress`. The parts after the first are meant
  // for the receiver's places from `place` on.
  bool send(ConnectionId id, const Packet& packet, std::optional<std::uint32_t> place = {});

  // Works until there is an event or nothing to do. After the latter, and only then, `descriptor`
  // becomes readable when there is something again.
  std::optional<Event> progress();
  // Whether `progress` gave up with `descriptor` readable. UCX cannot sleep while a peer's queue in
  // shared memory is full, or while a message in its own is half written. If that peer has frozen
  // or died, neither ever ends.
  [[nodiscard]] bool is_stalled() const { return is_stalled_; }
  [[nodiscard]] int descriptor() const;
  // Makes it readable now. Any thread may call this.
  void wake();

 private:
  struct Header;
  struct Connection;
  struct Transfer;

  ConnectionId add_connection(ucp_ep_params_t parameters, bool is_trusted);
  void fail(Connection& connection);
  ucs_status_t receive(std::span<const std::byte> header, std::span<std::byte> data,
                       const ucp_am_recv_param_t& parameters);
  void count_part(Connection& connection, std::uint64_t sequence);
  bool track(std::unique_ptr<Transfer> transfer, ucs_status_ptr_t request);
  void complete(const Transfer& transfer, ucs_status_t status);

  BufferPool buffers_;
  FindPlace find_place_;
  std::deque<Event> events_;
  std::map<ConnectionId, std::shared_ptr<Connection>> connections_;
  std::map<ucp_ep_h, ConnectionId> by_endpoint_;
  std::map<const Transfer*, std::unique_ptr<Transfer>> transfers_;
  ConnectionId next_id_ = 0;
  bool is_stalled_ = false;
  std::unique_ptr<ucp_context, decltype(&ucp_cleanup)> context_;
  std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)> worker_;
  std::unique_ptr<ucp_listener, decltype(&ucp_listener_destroy)> listener_;
};

}  // namespace rollmesh::comm
