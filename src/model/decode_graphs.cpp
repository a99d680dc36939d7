#include "model/decode_graphs.h"

#include <ATen/ops/from_blob.h>

namespace rollmesh::model {
namespace {

// The tensors that blocks read and that have a row per token. The slots come first.
template <class Context, class Residual>
auto list_token_inputs(Context& context, Residual& residual) {
  std::vector inputs = {&context.slots, &residual};
  for (auto& rope : context.ropes) inputs.insert(inputs.end(), {&rope.cos, &rope.sin});
  return inputs;
}

// The other tensors that blocks read.
template <class Context>
auto list_table_inputs(Context& context) {
  std::vector<decltype(&context.slots)> inputs;
  for (auto& table : context.attention.tables) inputs.push_back(&table);
  if (context.states.table.defined()) inputs.push_back(&context.states.table);
  if (context.adapted_rows.defined()) inputs.push_back(&context.adapted_rows);
  return inputs;
}

// Gives each row of padding a segment without state. Outside a graph, those rows do not exist.
ForwardContext with_padded_states(const kernels::Kernels& kernels, ForwardContext context) {
  if (!context.states.segments.empty())
    context.states = kernels.plan_states(context.states.segments, context.attention.graph_rows);
  return context;
}

Tensor without_ownership(const Tensor& tensor) {
  return at::for_blob(tensor.data_ptr(), tensor.sizes())
      .strides(tensor.strides())
      .options(tensor.options())
      .target_device(tensor.device())
      .make_tensor();
}

}  // namespace

ForwardContext DecodeGraphs::with_all_adapters(ForwardContext context) const {
  if (context.adapted.empty()) return context;
  std::vector<Range> rows(adapters_.size());
  for (const auto& [own_rows, adapter] : context.adapted) {
    const auto index = std::ranges::find(adapters_, adapter) - adapters_.begin();
    TORCH_CHECK(rows.at(index).size == 0, "an adapter's rows must be consecutive");
    rows[index] = own_rows;
  }
  context.adapted.clear();
  for (std::size_t index = 0; index < rows.size(); ++index)
    context.adapted.push_back({rows[index], adapters_[index]});
  context.adapted_rows = kernels_.upload_ranges(rows);
  return context;
}

DecodeGraphs::Graph DecodeGraphs::allocate(const ForwardContext& context,
                                           const Tensor& residual) const {
  Graph graph = {context, residual};
  // A block that read these would get the same values in every replay.
  graph.context.ids = graph.context.positions = Tensor();
  graph.context.attention.segments.clear();
  graph.context.states.segments.clear();
  for (Tensor* input : list_token_inputs(graph.context, graph.residual)) {
    std::vector<int64_t> shape = input->sizes().vec();
    shape.front() = context.attention.graph_rows;
    *input = kernels_.empty(shape, input->scalar_type()).zero_();
  }
  for (Tensor* input : list_table_inputs(graph.context))
    *input = kernels_.empty(input->sizes(), input->scalar_type());
  return graph;
}

std::vector<Tensor> DecodeGraphs::run(const ForwardContext& context, const Tensor& residual) {
  const ForwardContext pass = with_padded_states(kernels_, with_all_adapters(context));
  const auto tables = list_table_inputs(pass);
  std::vector<int64_t> shape = {pass.attention.graph_rows};
  for (const Tensor* table : tables) shape.push_back(table->numel());
  if (!graphs_.contains(shape)) graphs_.emplace(shape, allocate(pass, residual));
  Graph& graph = graphs_.at(shape);

  const int64_t tokens = residual.size(0);
  const auto token_inputs = list_token_inputs(graph.context, graph.residual);
  for (std::size_t index = 0; const Tensor* input : list_token_inputs(pass, residual))
    token_inputs[index++]->narrow(0, 0, tokens).copy_(*input);
  graph.context.slots.slice(0, tokens).fill_(-1);
  for (std::size_t index = 0; const Tensor* table : list_table_inputs(graph.context))
    table->copy_(*tables[index++]);

  if (graph.replay) {
    graph.replay();
    return graph.outputs;
  }
  std::vector<Tensor> outputs = forward_(graph.context, graph.residual);
  int64_t output_bytes = 0;
  for (const Tensor& output : outputs) output_bytes += static_cast<int64_t>(output.nbytes());
  const auto record = [&] {
    for (const Tensor& output : forward_(graph.context, graph.residual))
      graph.outputs.push_back(without_ownership(output));
  };
  graph.replay = kernels_.graph_capture()(record, output_bytes);
  return outputs;
}

}  // namespace rollmesh::model
