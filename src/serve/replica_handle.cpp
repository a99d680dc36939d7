#include "serve/replica_handle.h"

namespace rollmesh::serve {
namespace {

control::Future start_program(StageProgram& program, bool is_last) {
  program.arguments["is_last"] = is_last;
  return program.group.run_on_replicas(program.call, {program.arguments});
}

}  // namespace

ReplicaHandle::ReplicaHandle(StageProgram program, bool is_last)
    : dp_assignments(program.group.replicas()),
      program_(std::move(program)),
      future_(start_program(program_, is_last)) {}

void ReplicaHandle::send(const ReplicaCommand& command, std::vector<at::Tensor> tensors) const {
  future_.send_to_worker(program_.group.leader(0), {command, std::move(tensors)});
}

void ReplicaHandle::fetch_input(int64_t assignment_id, int64_t dp_rank,
                                const std::vector<schema::ResultRef>& sources) const {
  const std::vector<int64_t> workers = ranks(dp_rank);
  for (std::size_t index = 0; index < workers.size(); ++index) {
    future_.start_fetch(
        workers[index], input_result_id(assignment_id), sources,
        program_.input_names.empty() ? std::nullopt : std::optional(program_.input_names[index]));
  }
}

std::vector<schema::ResultRef> ReplicaHandle::make_result_refs(int64_t result_id,
                                                               int64_t dp_rank) const {
  std::vector<schema::ResultRef> result_refs;
  for (const int64_t worker : ranks(dp_rank))
    result_refs.push_back(program_.group.pool().make_result_ref(worker, result_id));
  return result_refs;
}

void ReplicaHandle::evict() {
  is_evicted_ = true;
  for (const int64_t worker : ranks()) program_.group.pool().evict(worker);
}

BufferLease::BufferLease(std::shared_ptr<ReplicaHandle> replica, int64_t result_id, int64_t dp_rank,
                         ByteCounter counter)
    : replica_(std::move(replica)),
      result_refs_(replica_->make_result_refs(result_id, dp_rank)),
      counter_(counter) {
  ++replica_->leases;
}

BufferLease::~BufferLease() {
  set_bytes(0);
  --replica_->leases;
}

void BufferLease::set_bytes(int64_t bytes) {
  (*replica_).*counter_ += bytes - std::exchange(bytes_, bytes);
}

}  // namespace rollmesh::serve
