#include "calls/hosted_model.h"

#include <ATen/ops/empty.h>

#include "calls/wire.h"
#include "kernels/rounding.h"
#include "model/head.h"

namespace rollmesh::calls {
namespace {

using model::Tensor;

constexpr const char* weights_state = "weights";

// Views of the command's `patches`, in what the worker owns of its `state`.
std::vector<Tensor> find_owned(Host& host, const control::Request& request) {
  const auto& [decoder, optimizer, offload, reuse_tokens, memo] = host.model(request);
  const std::string state = request.arguments().at("state");
  const auto moment = state == "mean" ? &kernels::Moments::mean : &kernels::Moments::square;
  const std::vector<Tensor> slices = offload.readable(
      state == weights_state ? decoder->weights().owned() : optimizer->slices(moment));
  std::vector<Tensor> views;
  for (const Json& patch : request.arguments().at("patches")) {
    views.push_back(model::view_patch(slices, patch));
  }
  return views;
}

// `inner` of a matrix that holds `outer`.
Tensor view_box(const Tensor& matrix, const spec::Box& outer, const spec::Box& inner) {
  return matrix.narrow(0, inner.rows.first - outer.rows.first, inner.rows.size)
      .narrow(1, inner.columns.first - outer.columns.first, inner.columns.size);
}

std::multimap<int64_t, std::pair<int64_t, spec::Patch>> list_owners(
    const spec::Model& model, const spec::Placement& placement) {
  std::multimap<int64_t, std::pair<int64_t, spec::Patch>> owners;
  const std::vector<spec::Patches> owned = spec::list_owned(model, placement);
  for (int64_t slot = 0; slot < std::ssize(owned); ++slot) {
    for (const spec::Patch& patch : owned[slot]) owners.insert({patch.weight, {slot, patch}});
  }
  return owners;
}

void offload_model(Hosted& hosted, bool keeps_weights) {
  using Content = model::Offload::Content;
  auto& [decoder, optimizer, offload, reuse_tokens, memo] = hosted;
  const Content weights =
      decoder->weights().storage().trainable ? Content::changing : Content::frozen;
  for (const auto& [layer, values, grads, own] : decoder->weights().buckets()) {
    for (const Tensor& tensor : {values, own.value, own.master}) {
      if (tensor.defined() && !(keeps_weights && tensor.is_alias_of(values)))
        offload.remove(tensor, weights);
    }
    for (const Tensor& tensor : {grads, own.grad}) offload.remove(tensor, Content::zeros);
  }
  if (!optimizer) return;
  for (const auto moment : {&kernels::Moments::mean, &kernels::Moments::square}) {
    for (const Tensor& tensor : optimizer->slices(moment))
      offload.remove(tensor, Content::changing);
  }
}

}  // namespace

HostedModel::HostedModel(control::Pool& pool, std::string name, spec::Model model,
                         const spec::Placement& placement, bool bfloat16, bool trainable,
                         const HostedModel* base)
    : name_(std::move(name)),
      model_(std::move(model)),
      group_(pool, placement),
      bfloat16_(bfloat16),
      base_(base),
      owners_(list_owners(model_, placement)) {
  const model::Storage storage = {bfloat16, trainable, placement.layout.shard_gradients,
                                  placement.layout.shard_weights};
  Json arguments = {
      {"model", name_}, {"spec", model_}, {"placement", placement}, {"storage", storage}};
  if (base != nullptr) arguments["base"] = base->name();
  group_.all("create", {arguments}).get();
}

HostedModel::HostedModel(const HostedModel& original, std::string name,
                         const spec::Placement& placement)
    : name_(std::move(name)),
      model_(original.model_),
      group_(original.group_.pool(), placement),
      bfloat16_(original.bfloat16_),
      base_(nullptr),
      owners_(list_owners(model_, placement)) {}

void HostedModel::unload() const { group_.all("unload", {{{"model", name_}}}).get(); }

void HostedModel::load(const model::Source& weights, int64_t version) {
  scatter(weights_state, weights);
  group_.all("finish_loading", {{{"model", name_}, {"version", version}}}).get();
  version_ = version;
}

void HostedModel::add_optimizer(const train::Optimization& settings) {
  group_.all("add_optimizer", {{{"model", name_}, {"settings", settings}}}).get();
  optimization_ = settings;
}

void HostedModel::offload(const std::vector<int64_t>& keep_weights) const {
  if (!group_.placement().layout.offload) return;
  std::ignore = group_.all("offload", {{{"model", name_}, {"keep_weights", keep_weights}}});
}

void HostedModel::restore() const {
  if (group_.placement().layout.offload) std::ignore = group_.all("restore", {{{"model", name_}}});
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

std::map<int64_t, spec::Patches> HostedModel::find_owners(const model::Stored& stored,
                                                          bool with_copies) const {
  std::map<int64_t, spec::Patches> found;
  for (auto [at, end] = owners_.equal_range(stored.weight); at != end; ++at) {
    const auto& [slot, patch] = at->second;
    const spec::Box box = overlap(patch.box, stored.box);
    if (box.size() > 0 && (with_copies || !patch.is_copy)) found[slot].push_back(patch.cut(box));
  }
  return found;
}

model::Source HostedModel::gather(const std::string& state) const {
  return model::pack(model_, [this, state](const model::Stored& stored) {
    const auto owners = find_owners(stored, false);
    std::map<int64_t, control::Message> reads;
    for (const auto& [slot, patches] : owners) {
      reads[slot] = {{{"model", name_}, {"state", state}, {"patches", patches}}};
    }
    const std::vector<control::Answer> answers = group_.each("read", std::move(reads)).get();
    const Tensor& first = answers.at(0).value.tensors.at(0);
    if (first.numel() == stored.box.size()) return first;
    const Tensor whole = at::empty({stored.box.rows.size, stored.box.columns.size}, at::kFloat);
    for (const control::Answer& answer : answers) {
      const spec::Patches& patches = owners.at(answer.slot);
      for (std::size_t index = 0; index < patches.size(); ++index) {
        view_box(whole, stored.box, patches[index].box).copy_(answer.value.tensors.at(index));
      }
    }
    return whole;
  });
}

void HostedModel::scatter(const std::string& state, const model::Source& source) {
  // One tensor travels while the next is read.
  std::optional<control::Future> written;
  model::unpack(model_, source, [&](const model::Stored& stored, const Tensor& matrix) {
    std::map<int64_t, control::Message> writes;
    for (const auto& [slot, patches] : find_owners(stored, true)) {
      writes[slot] = {{{"model", name_}, {"state", state}, {"patches", patches}}};
      for (const spec::Patch& patch : patches) {
        // A copy, since the source's memory may be an interpreter's to free.
        writes[slot].tensors.push_back(
            view_box(matrix, stored.box, patch.box).clone(at::MemoryFormat::Contiguous));
      }
    }
    if (written) written->get();
    written = group_.each("write", std::move(writes));
  });
  if (written) written->get();
}

control::Calls model_calls(Host& host) {
  control::Calls calls;
  calls["create"] = [&](control::Request& request) {
    const Json& arguments = request.arguments();
    const std::string name = arguments.at("model");
    host.models.erase(name);
    auto decoder = std::make_shared<model::Decoder>(
        arguments.at("spec"), host.kernels, arguments.at("storage"),
        host.join(arguments.at("placement"), false), host.base(arguments));
    host.models.emplace(name, Hosted{std::move(decoder), nullptr, model::Offload(host.kernels),
                                     arguments.at("placement").at("layout").at("reuse_tokens")});
  };
  calls["unload"] = [&](control::Request& request) {
    host.model(request).memo.reset();
    host.model(request).decoder.reset();
  };
  calls["write"] = [&](control::Request& request) {
    const std::vector<Tensor> views = find_owned(host, request);
    for (std::size_t index = 0; index < views.size(); ++index) {
      kernels::copy_weights(views[index], request.tensors().at(index));
    }
  };
  calls["read"] = [&](control::Request& request) {
    request.answer({.tensors = find_owned(host, request)});
  };
  calls["finish_loading"] = [&](control::Request& request) {
    host.model(request).memo.reset();
    host.decoder(request).weights().finish_loading(request.arguments().at("version"));
  };
  calls["add_optimizer"] = [&](control::Request& request) {
    host.model(request).optimizer = std::make_unique<train::Optimizer>(
        host.decoder(request), request.arguments().at("settings"));
  };
  calls["offload"] = [&](control::Request& request) {
    const std::vector<int64_t> keepers = request.arguments().at("keep_weights");
    offload_model(host.model(request), std::ranges::count(keepers, host.worker.rank()) > 0);
  };
  calls["restore"] = [&](control::Request& request) { host.model(request).offload.restore(); };
  calls["logits"] = [&](control::Request& request) {
    request.answer({.tensors = {model::sequence_logits(host.decoder(request),
                                                       request.arguments().at("ids"))}});
  };
  return calls;
}

}  // namespace rollmesh::calls
