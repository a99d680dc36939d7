#include "calls/hosted_model.h"

#include "calls/wire.h"
#include "model/head.h"

namespace rollmesh::calls {
namespace {

using model::Tensor;

constexpr const char* weights_state = "weights";

// Views of what a replica owns of the command's `state` and `place`.
std::vector<Tensor> find_owned(Host& host, const control::Request& request) {
  const Replica& replica = host.replica(request);
  const std::string state = request.arguments().at("state");
  const spec::Place place = request.arguments().at("place");
  if (state == weights_state) return replica.decoder->weights().owned(place);
  const auto moment = state == "mean" ? &kernels::Moments::mean : &kernels::Moments::square;
  return replica.decoder->weights().owned(place, replica.optimizer->slices(moment));
}

}  // namespace

HostedModel::HostedModel(control::Pool& pool, std::string name, spec::Model model,
                         const spec::Placement& placement, bool bfloat16, bool trainable)
    : name_(std::move(name)),
      model_(std::move(model)),
      group_(pool, placement),
      partition_(model_, group_.replicas()) {
  const model::Storage storage = {bfloat16, trainable, placement.layout.shard_gradients};
  const Json arguments = {
      {"model", name_}, {"spec", model_}, {"placement", placement}, {"storage", storage}};
  group_.all("create", {arguments}).get();
}

void HostedModel::load(const model::Source& weights, int64_t version) {
  scatter(weights_state, weights);
  group_.all("finish_loading", {{{"model", name_}, {"version", version}}}).get();
  version_ = version;
}

void HostedModel::add_optimizer(const train::Optimization& settings) {
  group_.all("add_optimizer", {{{"model", name_}, {"settings", settings}}}).get();
  optimization_ = settings;
}

void HostedModel::add_tokenizer(const std::string& tokenizer) {
  group_.all("add_tokenizer", {{{"model", name_}, {"tokenizer", tokenizer}}}).get();
}

model::Source HostedModel::weights() const { return gather(weights_state); }

std::vector<std::string> HostedModel::moment_names() const {
  if (optimization_.method == train::Method::sgd) return {};
  return {"mean", "square"};
}

model::Source HostedModel::moments() const {
  model::Source all;
  std::map<std::string, model::Source> sources;
  for (const std::string& moment : moment_names()) {
    sources[moment] = gather(moment);
    for (const auto& [name, shape] : sources[moment].shapes)
      all.shapes[concat(moment, ".", name)] = shape;
  }
  all.read = [sources](const std::string& name) {
    const std::size_t dot = name.find('.');
    return sources.at(name.substr(0, dot)).read(name.substr(dot + 1));
  };
  return all;
}

void HostedModel::load_moments(const std::function<Tensor(const std::string&)>& read) {
  for (const std::string& moment : moment_names()) {
    scatter(moment, {weights().shapes,
                     [&](const std::string& name) { return read(concat(moment, ".", name)); }});
  }
}

Tensor HostedModel::logits(const std::vector<int64_t>& ids) const {
  return group_.one(0, "logits", {{{"model", name_}, {"ids", ids}}}).next().value.tensors.at(0);
}

model::Source HostedModel::gather(const std::string& state) const {
  return model::pack(partition_, [this, state](const spec::Place& place) {
    const Json arguments = {{"model", name_}, {"state", state}, {"place", place}};
    std::map<int64_t, Tensor> by_offset;
    for (const control::Answer& answer : group_.all("read", {arguments}).get()) {
      const auto pieces = partition_.pieces(place, answer.slot);
      for (std::size_t index = 0; index < pieces.size(); ++index) {
        by_offset[pieces[index].in_place.first] = answer.value.tensors.at(index);
      }
    }
    std::vector<Tensor> pieces;
    for (const auto& [offset, piece] : by_offset) pieces.push_back(piece);
    return pieces.size() == 1 ? pieces.front() : at::cat(pieces);
  });
}

void HostedModel::scatter(const std::string& state, const model::Source& source) {
  // One tensor travels while the next is read.
  std::vector<control::Future> writes;
  const auto await_writes = [&] {
    for (control::Future& write : std::exchange(writes, {})) write.get();
  };
  model::unpack(model_, partition_, source, [&](const spec::Place& place, const Tensor& values) {
    await_writes();
    for (int64_t replica = 0; replica < group_.replicas(); ++replica) {
      control::Message arguments = {{{"model", name_}, {"state", state}, {"place", place}}};
      for (const spec::Partition::Piece& piece : partition_.pieces(place, replica)) {
        arguments.tensors.push_back(values.narrow(0, piece.in_place.first, piece.in_place.size));
      }
      if (!arguments.tensors.empty()) writes.push_back(group_.one(replica, "write", arguments));
    }
  });
  await_writes();
}

control::Calls model_calls(Host& host) {
  control::Calls calls;
  calls["create"] = [&](control::Request& request) {
    const Json& arguments = request.arguments();
    host.models[arguments.at("model")] = {std::make_unique<model::Decoder>(
        arguments.at("spec"), host.kernels, arguments.at("storage"),
        host.worker.collectives(arguments.at("placement"), spec::Axis::dp))};
  };
  calls["write"] = [&](control::Request& request) {
    const std::vector<Tensor> views = find_owned(host, request);
    for (std::size_t index = 0; index < views.size(); ++index) {
      views[index].copy_(request.tensors().at(index));
    }
  };
  calls["read"] = [&](control::Request& request) {
    request.answer({.tensors = find_owned(host, request)});
  };
  calls["finish_loading"] = [&](control::Request& request) {
    host.replica(request).decoder->weights().finish_loading(request.arguments().at("version"));
  };
  calls["add_optimizer"] = [&](control::Request& request) {
    Replica& replica = host.replica(request);
    replica.optimizer =
        std::make_unique<train::Optimizer>(*replica.decoder, request.arguments().at("settings"));
  };
  calls["add_tokenizer"] = [&](control::Request& request) {
    host.replica(request).decode =
        host.platform.open_tokenizer(request.arguments().at("tokenizer"));
  };
  calls["logits"] = [&](control::Request& request) {
    const model::Decoder& decoder = *host.replica(request).decoder;
    request.answer({.tensors = {model::sequence_logits(decoder, request.arguments().at("ids"))}});
  };
  return calls;
}

}  // namespace rollmesh::calls
