#include "calls/distributed_model.h"

#include <ATen/ops/empty.h>

#include "calls/wire.h"
#include "kernels/rounding.h"
#include "model/heads/vocab_projection.h"

namespace rollmesh::calls {
namespace {

using model::Tensor;

constexpr const char* weights_state = "weights";

// Views of the command's `patches`, in what the worker owns of its `state`.
std::vector<Tensor> find_owned(WorkerState& host, const control::Command& request) {
  const auto& [decoder, optimizer, offload, reuse_tokens, memo] = host.model(request);
  const std::string state = request.arguments().at("state");
  const auto moment = state == "mean" ? &kernels::AdamMoments::mean : &kernels::AdamMoments::square;
  const std::vector<Tensor> slices = offload.readable(
      state == weights_state ? decoder->weights().owned() : optimizer->slices(moment));
  std::vector<Tensor> views;
  for (const Json& patch : request.arguments().at("patches")) {
    views.push_back(model::view_slice(slices, patch));
  }
  return views;
}

// `inner` of a matrix that holds `outer`.
Tensor view_box(const Tensor& matrix, const schema::Rect& outer, const schema::Rect& inner) {
  return matrix.narrow(0, inner.rows.first - outer.rows.first, inner.rows.size)
      .narrow(1, inner.columns.first - outer.columns.first, inner.columns.size);
}

std::multimap<int64_t, std::pair<int64_t, schema::ParamSlice>> list_owners(
    const schema::ModelSpec& model, const schema::Placement& placement) {
  std::multimap<int64_t, std::pair<int64_t, schema::ParamSlice>> owners;
  const std::vector<schema::ParamSlices> owned = schema::list_owned(model, placement);
  for (int64_t slot = 0; slot < std::ssize(owned); ++slot) {
    for (const schema::ParamSlice& patch : owned[slot]) owners.insert({patch.param, {slot, patch}});
  }
  return owners;
}

void offload_model(LocalModel& hosted, bool keeps_weights) {
  using Content = model::Offloader::Content;
  auto& [decoder, optimizer, offload, reuse_tokens, memo] = hosted;
  const Content weights =
      decoder->weights().storage().trainable ? Content::changing : Content::frozen;
  for (const auto& [layer, values, grads, own] : decoder->weights().buckets()) {
    for (const Tensor& tensor : {values, own.value, own.master}) {
      if (tensor.defined() && !(keeps_weights && tensor.is_alias_of(values)))
        offload.offload(tensor, weights);
    }
    for (const Tensor& tensor : {grads, own.grad}) offload.offload(tensor, Content::zeros);
  }
  if (!optimizer) return;
  for (const auto moment : {&kernels::AdamMoments::mean, &kernels::AdamMoments::square}) {
    for (const Tensor& tensor : optimizer->slices(moment))
      offload.offload(tensor, Content::changing);
  }
}

}  // namespace

DistributedModel::DistributedModel(control::WorkerPool& pool, std::string name,
                                   schema::ModelSpec model, const schema::Placement& placement,
                                   bool bfloat16, bool trainable, const DistributedModel* base)
    : name_(std::move(name)),
      model_(std::move(model)),
      group_(pool, placement),
      bfloat16_(bfloat16),
      base_(base),
      owners_(list_owners(model_, placement)) {
  const model::StorageOptions storage = {bfloat16, trainable, placement.options.shard_gradients,
                                         placement.options.shard_weights};
  Json arguments = {
      {"model", name_}, {"spec", model_}, {"placement", placement}, {"storage", storage}};
  if (base != nullptr) arguments["base"] = base->name();
  group_.run_on_all("create", {arguments}).get();
}

DistributedModel::DistributedModel(const DistributedModel& original, std::string name,
                                   const schema::Placement& placement)
    : name_(std::move(name)),
      model_(original.model_),
      group_(original.group_.pool(), placement),
      bfloat16_(original.bfloat16_),
      base_(nullptr),
      owners_(list_owners(model_, placement)) {}

void DistributedModel::unload() const { group_.run_on_all("unload", {{{"model", name_}}}).get(); }

void DistributedModel::load(const model::StateDict& weights, int64_t version) {
  scatter(weights_state, weights);
  group_.run_on_all("finish_loading", {{{"model", name_}, {"version", version}}}).get();
  version_ = version;
}

void DistributedModel::add_optimizer(const train::OptimizerConfig& settings) {
  group_.run_on_all("add_optimizer", {{{"model", name_}, {"settings", settings}}}).get();
  optimization_ = settings;
}

void DistributedModel::offload(const std::vector<int64_t>& keep_weights) const {
  if (!group_.placement().options.offload) return;
  std::ignore = group_.run_on_all("offload", {{{"model", name_}, {"keep_weights", keep_weights}}});
}

void DistributedModel::restore() const {
  if (group_.placement().options.offload)
    std::ignore = group_.run_on_all("restore", {{{"model", name_}}});
}

model::StateDict DistributedModel::weights() const { return gather(weights_state); }

std::vector<std::string> DistributedModel::moment_names() const {
  if (optimization_.method == train::OptimizerKind::sgd) return {};
  return {"mean", "square"};
}

model::StateDict DistributedModel::moments() const {
  model::StateDict all;
  std::map<std::string, model::StateDict> sources;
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

void DistributedModel::load_moments(const std::function<Tensor(const std::string&)>& read) {
  for (const std::string& moment : moment_names()) {
    scatter(moment, {weights().shapes,
                     [&](const std::string& name) { return read(concat(moment, ".", name)); }});
  }
}

Tensor DistributedModel::logits(const std::vector<int64_t>& ids) const {
  return group_.run_on_replica(0, "logits", {{{"model", name_}, {"ids", ids}}})
      .next()
      .value.tensors.at(0);
}

std::map<int64_t, schema::ParamSlices> DistributedModel::find_owners(
    const model::ParamRegion& stored, bool with_copies) const {
  std::map<int64_t, schema::ParamSlices> found;
  for (auto [at, end] = owners_.equal_range(stored.param); at != end; ++at) {
    const auto& [slot, patch] = at->second;
    const schema::Rect box = intersect(patch.rect, stored.rect);
    if (box.size() > 0 && (with_copies || !patch.is_copy)) found[slot].push_back(patch.narrow(box));
  }
  return found;
}

model::StateDict DistributedModel::gather(const std::string& state) const {
  return model::make_state_dict(model_, [this, state](const model::ParamRegion& stored) {
    const auto owners = find_owners(stored, false);
    std::map<int64_t, control::Message> reads;
    for (const auto& [slot, patches] : owners) {
      reads[slot] = {{{"model", name_}, {"state", state}, {"patches", patches}}};
    }
    const std::vector<control::Response> answers =
        group_.run_on_each("read", std::move(reads)).get();
    const Tensor& first = answers.at(0).value.tensors.at(0);
    if (first.numel() == stored.rect.size()) return first;
    const Tensor whole = at::empty({stored.rect.rows.size, stored.rect.columns.size}, at::kFloat);
    for (const control::Response& answer : answers) {
      const schema::ParamSlices& patches = owners.at(answer.slot);
      for (std::size_t index = 0; index < patches.size(); ++index) {
        view_box(whole, stored.rect, patches[index].rect).copy_(answer.value.tensors.at(index));
      }
    }
    return whole;
  });
}

void DistributedModel::scatter(const std::string& state, const model::StateDict& source) {
  // One tensor travels while the next is read.
  std::optional<control::Future> written;
  model::read_state_dict(
      model_, source, [&](const model::ParamRegion& stored, const Tensor& matrix) {
        std::map<int64_t, control::Message> writes;
        for (const auto& [slot, patches] : find_owners(stored, true)) {
          writes[slot] = {{{"model", name_}, {"state", state}, {"patches", patches}}};
          for (const schema::ParamSlice& patch : patches) {
            // A copy, since the source's memory may be an interpreter's to free.
            writes[slot].tensors.push_back(
                view_box(matrix, stored.rect, patch.rect).clone(at::MemoryFormat::Contiguous));
          }
        }
        if (written) written->get();
        written = group_.run_on_each("write", std::move(writes));
      });
  if (written) written->get();
}

control::CommandHandlers model_handlers(WorkerState& host) {
  control::CommandHandlers calls;
  calls["create"] = [&](control::Command& request) {
    const Json& arguments = request.arguments();
    const std::string name = arguments.at("model");
    host.models.erase(name);
    std::shared_ptr<model::Model> decoder =
        model::make_model(arguments.at("spec"), host.kernels, arguments.at("storage"),
                          host.join(arguments.at("placement"), false), host.base(arguments));
    host.models.emplace(name,
                        LocalModel{std::move(decoder), nullptr, model::Offloader(host.kernels),
                                   arguments.at("placement").at("options").at("reuse_tokens")});
  };
  calls["unload"] = [&](control::Command& request) {
    host.model(request).activation_cache.reset();
    host.model(request).decoder.reset();
  };
  calls["write"] = [&](control::Command& request) {
    const std::vector<Tensor> views = find_owned(host, request);
    for (std::size_t index = 0; index < views.size(); ++index) {
      kernels::copy_weights(views[index], request.tensors().at(index));
    }
  };
  calls["read"] = [&](control::Command& request) {
    request.respond({.tensors = find_owned(host, request)});
  };
  calls["finish_loading"] = [&](control::Command& request) {
    host.model(request).activation_cache.reset();
    host.decoder(request).weights().finish_loading(request.arguments().at("version"));
  };
  calls["add_optimizer"] = [&](control::Command& request) {
    host.model(request).optimizer = std::make_unique<train::Optimizer>(
        host.decoder(request), request.arguments().at("settings"));
  };
  calls["offload"] = [&](control::Command& request) {
    const std::vector<int64_t> keepers = request.arguments().at("keep_weights");
    offload_model(host.model(request), std::ranges::count(keepers, host.worker.rank()) > 0);
  };
  calls["restore"] = [&](control::Command& request) { host.model(request).offload.restore(); };
  calls["logits"] = [&](control::Command& request) {
    request.respond({.tensors = {model::sequence_logits(host.decoder(request),
                                                        request.arguments().at("ids"))}});
  };
  return calls;
}

}  // namespace rollmesh::calls
