#include "calls/held_tensors.h"

#include <ATen/ops/empty.h>

namespace rollmesh::calls {

std::vector<model::Tensor> view_slices(WorkerState& state, const model::HeldSlices& held) {
  const LocalModel& local = state.models.at(held.model);
  const auto moment =
      held.state == mean_state ? &kernels::AdamMoments::exp_avg : &kernels::AdamMoments::exp_avg_sq;
  const std::vector<model::Tensor> flat_tensors = local.offloader.readable(
      held.state == weights_state ? local.shard->weights().owned()
                                  : local.optimizer->moment_tensors(moment));
  std::vector<model::Tensor> views;
  for (const model::HeldSlice& slice : held.slices) views.push_back(slice.view(flat_tensors));
  return views;
}

model::Tensor join_pieces(const schema::Rect& rect, const std::vector<TensorPiece>& pieces,
                          const model::Tensor& buffer) {
  int64_t covered = 0;
  for (const TensorPiece& piece : pieces) covered += piece.rect.size();
  if (covered != rect.size()) throw std::logic_error("the slices do not cover their tensor");
  if (pieces.size() == 1) return pieces.front().values;
  buffer.resize_({rect.rows.size, rect.columns.size});
  for (const TensorPiece& piece : pieces)
    model::view_rect(buffer, rect, piece.rect).copy_(piece.values.cpu());
  return buffer;
}

model::Tensor gather_rect(control::WorkerPool& pool, const model::HeldTensor& tensor,
                          const schema::Rect& rect) {
  const model::HeldTensor wanted = model::slices_within(tensor, rect);
  std::map<int64_t, control::Message> reads;
  for (const auto& [worker, held] : wanted) reads[worker].body = held;
  std::vector<TensorPiece> pieces;
  for (const control::Response& response : run_on_ranks(pool, "read", std::move(reads)).get()) {
    const std::vector<model::HeldSlice>& slices = wanted.at(response.worker).slices;
    for (std::size_t index = 0; index < slices.size(); ++index)
      pieces.push_back({slices[index].rect, response.value.tensors.at(index)});
  }
  return join_pieces(rect, pieces, at::empty({0}, at::kFloat));
}

control::Future run_on_ranks(control::WorkerPool& pool, const std::string& name,
                             std::map<int64_t, control::Message> arguments) {
  std::vector<control::WorkerCommand> commands;
  for (auto& [worker, own] : arguments)
    commands.push_back({.worker = worker, .arguments = std::move(own), .slots = {worker}});
  return pool.submit(name, std::move(commands));
}

std::vector<control::Response> await_file_access(control::Future future, const std::string& path,
                                                 const CancelCheck& check) {
  constexpr std::chrono::minutes timeout{30};
  const Stopwatch waited;
  if (check) check();
  return future.get([&] {
    if (check) check();
    if (waited.elapsed() < timeout) return;
    throw WorkerError(concat("a worker has waited ", timeout.count(), " minutes for ", path,
                             ". Check that its file system answers on every host."));
  });
}

control::CommandHandlers held_tensor_handlers(WorkerState& state) {
  control::CommandHandlers handlers;
  handlers["read"] = [&state](control::Command& command) {
    command.respond({.tensors = view_slices(state, command.arguments())});
  };
  return handlers;
}

}  // namespace rollmesh::calls
