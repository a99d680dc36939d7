#include "comm/process_group.h"

#include <ATen/ops/add.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace rollmesh::comm {
namespace {

// Runs `action`, and rethrows any exception from it as a PeerError.
template <class Action>
auto with_peer_errors(const Action& action) {
  try {
    return action();
  } catch (const c10::Error& error) {
    throw PeerError(concat("a collective failed: ", error.what_without_backtrace()));
  } catch (const std::exception& error) {
    throw PeerError(concat("a collective failed: ", error.what()));
  }
}

// Starts the c10d collective that `action` launches on `tensor`, and returns the wait for it.
template <class Start>
ProcessGroup::Wait start_collective(const Tensor& tensor, const Start& action) {
  TORCH_CHECK(tensor.is_contiguous(), "a collective's tensors must be contiguous");
  return [work = with_peer_errors(action)] { with_peer_errors([&] { return work->wait(); }); };
}

bool is_gloo(const c10d::Backend& backend) { return backend.getBackendName() == "gloo"; }

}  // namespace

Backend open_backend(const cluster::Membership& membership, const std::vector<int64_t>& ranks,
                     const MakeBackend& make_backend) {
  const std::string name = "the group of " + cluster::format_workers(ranks);
  membership.barrier(name, ranks);
  const auto backend = with_peer_errors([&] {
    return make_backend(membership.store().prefix_store("c10d/" + name),
                        std::ranges::find(ranks, membership.rank()) - ranks.begin(),
                        std::ssize(ranks));
  });
  return {backend.get(), [backend](c10d::Backend*) {}};
}

ProcessGroup::ProcessGroup(PeerChannel& channel, std::vector<int64_t> ranks, Backend backend)
    : channel_(&channel),
      ranks_(std::move(ranks)),
      rank_(std::ranges::find(ranks_, channel.rank()) - ranks_.begin()),
      backend_(std::move(backend)) {}

c10d::Backend& ProcessGroup::backend() const {
  if (!backend_) throw std::logic_error("these workers have no backend for collectives");
  return *backend_;
}

std::vector<Message> ProcessGroup::exchange_messages(std::vector<Message> messages) const {
  const std::string topic = "collective";
  for (int64_t peer = 0; peer < size(); ++peer) {
    if (peer != rank_) channel_->send(ranks_[peer], topic, std::move(messages[peer]));
  }
  for (int64_t peer = 0; peer < size(); ++peer) {
    if (peer == rank_) continue;
    std::optional<PeerChannel::PeerMessage> received =
        channel_->receive(topic, ranks_[peer], peer_timeout);
    if (!received) throw PeerError(concat("worker ", ranks_[peer], " never joined a collective."));
    messages[peer] = std::move(received->message);
  }
  return messages;
}

std::vector<Json> ProcessGroup::all_gather_json(Json value) const {
  std::vector<Json> values;
  for (Message& message : exchange_messages(std::vector(size(), Message{std::move(value)}))) {
    values.push_back(std::move(message.body));
  }
  return values;
}

Tensor ProcessGroup::all_reduce(std::vector<Tensor> terms) const {
  // Rank 0's terms come first in the order of summation, so adding them locally changes no bits.
  // With a backend, every rank adds its terms locally, because the backend reduces one tensor.
  if (rank_ == 0 || backend_) {
    for (std::size_t at = 1; at < terms.size(); ++at) terms.front().add_(terms[at]);
    terms.resize(1);
  }
  if (size() == 1) return terms.front();
  if (backend_) {
    start_collective(terms.front(), [&] { return backend_->allreduce(terms); })();
    return terms.front();
  }
  std::vector<Tensor> all;
  for (const Message& message :
       exchange_messages(std::vector(size(), Message{.tensors = std::move(terms)})))
    all.insert(all.end(), message.tensors.begin(), message.tensors.end());
  Tensor total = buffers_.allocate(all.at(0).sizes(), all[0].scalar_type());
  at::add_out(total, all[0], all.at(1));
  for (std::size_t at = 2; at < all.size(); ++at) total.add_(all[at]);
  return total;
}

std::vector<Tensor> ProcessGroup::all_to_all(
    std::vector<Tensor> parts, const std::vector<std::vector<int64_t>>& shapes) const {
  std::vector<Tensor> received;
  if (backend_) {
    for (const auto& shape : shapes) received.push_back(parts.front().new_empty(shape));
    for (Tensor& part : parts) part = part.contiguous();
    start_collective(parts.front(), [&] { return backend_->alltoall(received, parts); })();
    return received;
  }
  std::vector<Message> messages;
  for (Tensor& part : parts) messages.push_back({.tensors = {std::move(part)}});
  for (const Message& message : exchange_messages(std::move(messages)))
    received.push_back(message.tensors.at(0));
  return received;
}

ProcessGroup::Wait ProcessGroup::reduce_scatter(Tensor slice, Tensor whole) const {
  if (size() == 1) return [slice, whole] { slice.copy_(whole); };
  TORCH_CHECK(slice.is_contiguous(), "a collective's tensors must be contiguous");
  if (!is_gloo(backend()))
    return start_collective(whole, [&] { return backend()._reduce_scatter_base(slice, whole); });
  // Gloo's reduce-scatter all-reduces a new copy of the input, which costs time and memory that
  // malloc then retains. An in-place all-reduce avoids the copy.
  std::vector<Tensor> tensors = {whole};
  return [wait = start_collective(whole, [&] { return backend().allreduce(tensors); }), slice,
          own = whole.view({size(), -1})[rank_]] {
    wait();
    slice.copy_(own.view_as(slice));
  };
}

ProcessGroup::Wait ProcessGroup::all_gather(Tensor whole) const {
  if (size() == 1) return [] {};
  std::vector<Tensor> slices = whole.view({size(), -1}).unbind();
  if (!is_gloo(backend()))
    return start_collective(whole, [&] { return backend()._allgather_base(whole, slices[rank_]); });
  // Gloo's all-gather goes through a temporary buffer, so each rank broadcasts its slice in place.
  std::vector<Wait> waits;
  for (int64_t root = 0; root < size(); ++root) {
    std::vector<Tensor> tensors = {slices[root]};
    waits.push_back(
        start_collective(whole, [&] { return backend().broadcast(tensors, {.rootRank = root}); }));
  }
  return [waits] {
    for (const Wait& wait : waits) wait();
  };
}

}  // namespace rollmesh::comm
