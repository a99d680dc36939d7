#include "serve/replica.h"

namespace rollmesh::serve {
namespace {

control::Future start(Program& program, bool is_last) {
  program.arguments["is_last"] = is_last;
  return program.group.one(0, program.call, {program.arguments});
}

}  // namespace

Replica::Replica(Program program, bool is_last)
    : program_(std::move(program)), command_(start(program_, is_last)) {}

void Replica::send(const Order& order, std::vector<at::Tensor> tensors) const {
  const int64_t leader = program_.group.placement().line(mesh().front(), spec::Axis::pp).back();
  command_.reply(leader, {order, std::move(tensors)});
}

void Replica::gather(int64_t visit, const std::vector<spec::Held>& sources) const {
  for (std::size_t index = 0; index < mesh().size(); ++index) {
    command_.gather(mesh()[index], input_of(visit), sources,
                    program_.wanted.empty() ? std::nullopt : std::optional(program_.wanted[index]));
  }
}

std::vector<spec::Held> Replica::hold(int64_t result) const {
  std::vector<spec::Held> handles;
  for (const int64_t worker : mesh()) handles.push_back(program_.group.pool().hold(worker, result));
  return handles;
}

void Replica::dismiss() {
  is_gone_ = true;
  for (const int64_t worker : mesh()) program_.group.pool().dismiss(worker);
}

Lot::Lot(std::shared_ptr<Replica> replica, int64_t result, Account account)
    : replica_(std::move(replica)), handles_(replica_->hold(result)), account_(account) {
  ++replica_->lots;
}

Lot::~Lot() {
  set_bytes(0);
  --replica_->lots;
}

void Lot::set_bytes(int64_t bytes) {
  (*replica_).*account_ += bytes - std::exchange(bytes_, bytes);
}

}  // namespace rollmesh::serve
