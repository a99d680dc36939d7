#include "comm/collectives.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace rollmesh::comm {
namespace {

template <class Action>
auto blaming_peers(const Action& action) {
  try {
    return action();
  } catch (const c10::Error& error) {
    throw PeerError(concat("a collective failed: ", error.what_without_backtrace()));
  } catch (const std::exception& error) {
    throw PeerError(concat("a collective failed: ", error.what()));
  }
}

template <class Start>
Collectives::Wait start(const Tensor& tensor, const Start& action) {
  TORCH_CHECK(tensor.is_contiguous(), "a collective's tensors must be contiguous");
  return [work = blaming_peers(action)] { blaming_peers([&] { return work->wait(); }); };
}

}  // namespace

Collectives::Collectives(const cluster::Membership& membership, const std::vector<int64_t>& ranks,
                         const MakeBackend& make_backend)
    : index_(std::ranges::find(ranks, membership.rank()) - ranks.begin()),
      size_(std::ssize(ranks)) {
  if (size_ == 1) return;
  const std::string name = "the group of " + cluster::name_workers(ranks);
  membership.barrier(name, ranks);
  const auto backend = blaming_peers(
      [&] { return make_backend(membership.store().branch("c10d/" + name), index_, size_); });
  backend_ = {backend.get(), [backend](c10d::Backend*) {}};
}

void Collectives::sum(const Tensor& values) const {
  if (size_ == 1) return;
  std::vector<Tensor> tensors = {values};
  start(values, [&] { return backend_->allreduce(tensors); })();
}

Collectives::Wait Collectives::reduce_scatter(Tensor slice, Tensor whole) const {
  if (size_ == 1) return [slice, whole] { slice.copy_(whole); };
  TORCH_CHECK(slice.is_contiguous(), "a collective's tensors must be contiguous");
  return start(whole, [&] { return backend_->_reduce_scatter_base(slice, whole); });
}

Collectives::Wait Collectives::all_gather(Tensor whole) const {
  if (size_ == 1) return [] {};
  return start(whole, [&] {
    Tensor slice = whole.view({size_, -1})[index_];
    return backend_->_allgather_base(whole, slice);
  });
}

}  // namespace rollmesh::comm
