#include "serve/replica_handle.h"

namespace rollmesh::serve {
namespace {

control::Future start(StageProgram& program, bool is_last) {
  program.arguments["is_last"] = is_last;
  return program.group.run_on_replica(0, program.call, {program.arguments});
}

}  // namespace

ReplicaHandle::ReplicaHandle(StageProgram program, bool is_last)
    : program_(std::move(program)), command_(start(program_, is_last)) {}

void ReplicaHandle::send(const ReplicaCommand& order, std::vector<at::Tensor> tensors) const {
  const int64_t leader = program_.group.placement().group(mesh().front(), schema::Axis::pp).back();
  command_.reply(leader, {order, std::move(tensors)});
}

void ReplicaHandle::gather(int64_t visit, const std::vector<schema::ResultRef>& sources) const {
  for (std::size_t index = 0; index < mesh().size(); ++index) {
    command_.gather(mesh()[index], input_of(visit), sources,
                    program_.wanted.empty() ? std::nullopt : std::optional(program_.wanted[index]));
  }
}

std::vector<schema::ResultRef> ReplicaHandle::hold(int64_t result) const {
  std::vector<schema::ResultRef> handles;
  for (const int64_t worker : mesh()) handles.push_back(program_.group.pool().hold(worker, result));
  return handles;
}

void ReplicaHandle::dismiss() {
  is_gone_ = true;
  for (const int64_t worker : mesh()) program_.group.pool().evict(worker);
}

BufferLease::BufferLease(std::shared_ptr<ReplicaHandle> replica, int64_t result, Account account)
    : replica_(std::move(replica)), handles_(replica_->hold(result)), account_(account) {
  ++replica_->lots;
}

BufferLease::~BufferLease() {
  set_bytes(0);
  --replica_->lots;
}

void BufferLease::set_bytes(int64_t bytes) {
  (*replica_).*account_ += bytes - std::exchange(bytes_, bytes);
}

}  // namespace rollmesh::serve
