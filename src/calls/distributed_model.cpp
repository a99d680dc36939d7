#include "calls/distributed_model.h"

#include <ATen/ops/empty.h>

#include "calls/wire.h"
#include "kernels/rounding.h"
#include "model/heads/vocab_projection.h"

namespace rollmesh::calls {
namespace {

using model::Tensor;

constexpr const char* weights_kind = "weights";

// Returns views of the slices that the command's `patches` argument lists. Its `state` argument
// says whether they are slices of the weights or of one of Adam's moments.
std::vector<Tensor> view_owned_slices(WorkerState& state, const control::Command& command) {
  const auto& [shard, optimizer, offloader, reuse_tokens, activation_cache] =
      state.local_model(command);
  const std::string kind = command.arguments().at("state");
  const auto moment =
      kind == "mean" ? &kernels::AdamMoments::exp_avg : &kernels::AdamMoments::exp_avg_sq;
  const std::vector<Tensor> buffers = offloader.readable(
      kind == weights_kind ? shard->weights().owned() : optimizer->moment_tensors(moment));
  std::vector<Tensor> views;
  for (const Json& slice : command.arguments().at("slices")) {
    views.push_back(model::view_slice(buffers, slice));
  }
  return views;
}

// Returns a view of the rectangle `inner`, given a `matrix` that holds the rectangle `outer`.
Tensor view_rect(const Tensor& matrix, const schema::Rect& outer, const schema::Rect& inner) {
  return matrix.narrow(0, inner.rows.first - outer.rows.first, inner.rows.size)
      .narrow(1, inner.columns.first - outer.columns.first, inner.columns.size);
}

std::multimap<int64_t, std::pair<int64_t, schema::ParamSlice>> list_owners(
    const schema::ModelSpec& model, const schema::Placement& placement) {
  std::multimap<int64_t, std::pair<int64_t, schema::ParamSlice>> owners;
  const std::vector<schema::ParamSlices> owned = schema::list_owned(model, placement);
  for (int64_t slot = 0; slot < std::ssize(owned); ++slot) {
    for (const schema::ParamSlice& slice : owned[slot]) owners.insert({slice.param, {slot, slice}});
  }
  return owners;
}

void offload_model(LocalModel& local, bool keeps_weights) {
  using Content = model::Offloader::Content;
  auto& [shard, optimizer, offloader, reuse_tokens, activation_cache] = local;
  const Content weights =
      shard->weights().storage().trainable ? Content::changing : Content::frozen;
  for (const auto& [layer, values, grads, own] : shard->weights().buckets()) {
    for (const Tensor& tensor : {values, own.value, own.master}) {
      if (tensor.defined() && !(keeps_weights && tensor.is_alias_of(values)))
        offloader.offload(tensor, weights);
    }
    for (const Tensor& tensor : {grads, own.grad}) offloader.offload(tensor, Content::zeros);
  }
  if (!optimizer) return;
  for (const auto moment : {&kernels::AdamMoments::exp_avg, &kernels::AdamMoments::exp_avg_sq}) {
    for (const Tensor& tensor : optimizer->moment_tensors(moment))
      offloader.offload(tensor, Content::changing);
  }
}

}  // namespace

DistributedModel::DistributedModel(control::WorkerPool& pool, std::string name,
                                   schema::ModelSpec spec, const schema::Placement& placement,
                                   bool bfloat16, bool trainable, const DistributedModel* base)
    : name_(std::move(name)),
      spec_(std::move(spec)),
      group_(pool, placement),
      bfloat16_(bfloat16),
      base_(base),
      owners_(list_owners(spec_, placement)) {
  const model::StorageOptions storage = {bfloat16, trainable, placement.options.shard_gradients,
                                         placement.options.shard_weights};
  Json arguments = {
      {"model", name_}, {"spec", spec_}, {"placement", placement}, {"storage", storage}};
  if (base != nullptr) arguments["base"] = base->name();
  group_.run_on_all("create", {arguments}).get();
}

DistributedModel::DistributedModel(const DistributedModel& original, std::string name,
                                   const schema::Placement& placement)
    : name_(std::move(name)),
      spec_(original.spec_),
      group_(original.group_.pool(), placement),
      bfloat16_(original.bfloat16_),
      base_(nullptr),
      owners_(list_owners(spec_, placement)) {}

void DistributedModel::unload() const { group_.run_on_all("unload", {{{"model", name_}}}).get(); }

void DistributedModel::load(const model::StateDict& weights, int64_t version) {
  scatter(weights_kind, weights);
  group_.run_on_all("finish_loading", {{{"model", name_}, {"version", version}}}).get();
  version_ = version;
}

void DistributedModel::add_optimizer(const train::OptimizerConfig& settings) {
  group_.run_on_all("add_optimizer", {{{"model", name_}, {"settings", settings}}}).get();
  optimizer_config_ = settings;
}

void DistributedModel::offload(const std::vector<int64_t>& keep_weights) const {
  if (!group_.placement().options.offload) return;
  std::ignore = group_.run_on_all("offload", {{{"model", name_}, {"keep_weights", keep_weights}}});
}

void DistributedModel::restore() const {
  if (group_.placement().options.offload)
    std::ignore = group_.run_on_all("restore", {{{"model", name_}}});
}

model::StateDict DistributedModel::weights() const { return gather(weights_kind); }

std::vector<std::string> DistributedModel::moment_names() const {
  if (optimizer_config_.method == train::OptimizerKind::sgd) return {};
  return {"mean", "square"};
}

model::StateDict DistributedModel::moments() const {
  model::StateDict all;
  std::map<std::string, model::StateDict> by_moment;
  for (const std::string& moment : moment_names()) {
    by_moment[moment] = gather(moment);
    for (const auto& [name, shape] : by_moment[moment].shapes)
      all.shapes[concat(moment, ".", name)] = shape;
  }
  all.read = [by_moment](const std::string& name) {
    const std::size_t dot = name.find('.');
    return by_moment.at(name.substr(0, dot)).read(name.substr(dot + 1));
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
    const model::ParamRegion& region, bool with_copies) const {
  std::map<int64_t, schema::ParamSlices> found;
  for (auto [at, end] = owners_.equal_range(region.param); at != end; ++at) {
    const auto& [slot, slice] = at->second;
    const schema::Rect rect = intersect(slice.rect, region.rect);
    if (rect.size() > 0 && (with_copies || !slice.is_copy))
      found[slot].push_back(slice.narrow(rect));
  }
  return found;
}

model::StateDict DistributedModel::gather(const std::string& kind) const {
  return model::make_state_dict(spec_, [this, kind](const model::ParamRegion& region) {
    const auto owners = find_owners(region, /*with_copies=*/false);
    std::map<int64_t, control::Message> reads;
    for (const auto& [slot, slices] : owners) {
      reads[slot] = {{{"model", name_}, {"state", kind}, {"slices", slices}}};
    }
    const std::vector<control::Response> responses =
        group_.run_on_each("read", std::move(reads)).get();
    const Tensor& first = responses.at(0).value.tensors.at(0);
    if (first.numel() == region.rect.size()) return first;
    const Tensor whole = at::empty({region.rect.rows.size, region.rect.columns.size}, at::kFloat);
    for (const control::Response& response : responses) {
      const schema::ParamSlices& slices = owners.at(response.slot);
      for (std::size_t index = 0; index < slices.size(); ++index) {
        view_rect(whole, region.rect, slices[index].rect).copy_(response.value.tensors.at(index));
      }
    }
    return whole;
  });
}

void DistributedModel::scatter(const std::string& kind, const model::StateDict& tensors) {
  // Reading the next tensor overlaps with sending the previous one.
  std::optional<control::Future> pending_write;
  model::read_state_dict(
      spec_, tensors, [&](const model::ParamRegion& region, const Tensor& matrix) {
        std::map<int64_t, control::Message> writes;
        for (const auto& [slot, slices] : find_owners(region, /*with_copies=*/true)) {
          writes[slot] = {{{"model", name_}, {"state", kind}, {"slices", slices}}};
          for (const schema::ParamSlice& slice : slices) {
            // The slice is cloned because Python may own the tensor and free it during the send.
            writes[slot].tensors.push_back(
                view_rect(matrix, region.rect, slice.rect).clone(at::MemoryFormat::Contiguous));
          }
        }
        if (pending_write) pending_write->get();
        pending_write = group_.run_on_each("write", std::move(writes));
      });
  if (pending_write) pending_write->get();
}

control::CommandHandlers model_handlers(WorkerState& state) {
  control::CommandHandlers handlers;
  handlers["create"] = [&](control::Command& command) {
    const Json& arguments = command.arguments();
    const std::string name = arguments.at("model");
    state.models.erase(name);
    std::shared_ptr<model::Model> shard = model::make_model(
        arguments.at("spec"), state.kernels, arguments.at("storage"),
        state.make_parallel_context(arguments.at("placement"), /*without_dp=*/false),
        state.base_model(arguments));
    state.models.emplace(name,
                         LocalModel{std::move(shard), nullptr, model::Offloader(state.kernels),
                                    arguments.at("placement").at("options").at("reuse_tokens")});
  };
  handlers["unload"] = [&](control::Command& command) {
    state.local_model(command).activation_cache.reset();
    state.local_model(command).shard.reset();
  };
  handlers["write"] = [&](control::Command& command) {
    const std::vector<Tensor> views = view_owned_slices(state, command);
    for (std::size_t index = 0; index < views.size(); ++index) {
      kernels::copy_weights(views[index], command.tensors().at(index));
    }
  };
  handlers["read"] = [&](control::Command& command) {
    command.respond({.tensors = view_owned_slices(state, command)});
  };
  handlers["finish_loading"] = [&](control::Command& command) {
    state.local_model(command).activation_cache.reset();
    state.shard(command).weights().finish_loading(command.arguments().at("version"));
  };
  handlers["add_optimizer"] = [&](control::Command& command) {
    state.local_model(command).optimizer = std::make_unique<train::Optimizer>(
        state.shard(command), command.arguments().at("settings"));
  };
  handlers["offload"] = [&](control::Command& command) {
    const std::vector<int64_t> keeping_ranks = command.arguments().at("keep_weights");
    offload_model(state.local_model(command),
                  std::ranges::count(keeping_ranks, state.worker.rank()) > 0);
  };
  handlers["restore"] = [&](control::Command& command) {
    state.local_model(command).offloader.restore();
  };
  handlers["logits"] = [&](control::Command& command) {
    command.respond(
        {.tensors = {model::sequence_logits(state.shard(command), command.arguments().at("ids"))}});
  };
  return handlers;
}

}  // namespace rollmesh::calls
