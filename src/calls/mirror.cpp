#include "calls/mirror.h"

#include "calls/wire.h"
#include "model/reshard.h"

namespace rollmesh::calls {
namespace {

// A worker's part in keeping a copy fresh.
struct Mover {
  std::string source;
  std::vector<spec::Route> routes;
  std::function<std::shared_ptr<model::Decoder>()> make_copy;  // null if it only sends
};

Mover make_mover(Host& host, const Json& arguments) {
  Mover mover = {arguments.at("source"), arguments.at("routes")};
  const spec::Placement placement = arguments.at("placement");
  if (!placement.has(host.worker.rank())) return mover;
  host.models.insert_or_assign(arguments.at("model"),
                               Hosted{.offload = model::Offload(host.kernels)});
  mover.make_copy = [&host, team = host.join(placement, true), base = host.base(arguments),
                     model = arguments.at("spec").get<spec::Model>(),
                     storage = model::Storage{.bfloat16 = arguments.at("bfloat16")}] {
    return std::make_shared<model::Decoder>(model, host.kernels, storage, team, base);
  };
  return mover;
}

void move_weights(Host& host, const Mover& mover, const control::Request& request) {
  std::vector<model::Tensor> to;
  if (mover.make_copy) {
    std::shared_ptr<model::Decoder>& copy = host.model(request).decoder;
    if (!copy) copy = mover.make_copy();
    copy->weights().begin_loading();
    to = copy->weights().kept();
  }
  const auto source = host.models.find(mover.source);
  if (source == host.models.end()) {
    model::reshard(mover.routes, {}, to, host.worker);
    return;
  }
  const auto& [decoder, optimizer, offload, reuse_tokens, memo] = source->second;
  model::reshard(mover.routes, offload.readable(decoder->weights().kept()), to, host.worker);
  offload.rest();
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion): a base has no base
Mirror::Mirror(const HostedModel& model, const std::string& call, const spec::Placement& placement,
               bool lags)
    : model_(model), group_(model.group().pool(), placement), name_(model.name()) {
  const spec::Placement& source = model.group().placement();
  if (!lags && spec::can_share_weights(placement, source)) return;
  name_ += " for " + call;
  Json common = {{"model", name_},
                 {"source", model.name()},
                 {"spec", model.model()},
                 {"bfloat16", model.is_bfloat16()},
                 {"placement", placement}};
  if (model.base() != nullptr) {
    Mirror base(*model.base(), call, placement);
    base.refresh();
    common["base"] = base.name();
  }
  // A stage may have no adapter to receive.
  std::map<int64_t, std::vector<spec::Route>> routes;
  for (const int64_t worker : placement.mesh) routes.try_emplace(worker);
  for (const spec::Route& route :
       spec::list_routes(model.model(), source, placement, group_.pool().hosts())) {
    for (const int64_t worker : std::set{route.sender, route.receiver})
      routes[worker].push_back(route);
  }
  spec::Placement movers = {.mesh = {}, .layout = {.dp = std::ssize(routes)}};
  std::map<int64_t, control::Message> arguments;
  for (const auto& [worker, own] : routes) {
    common["routes"] = own;
    arguments[std::ssize(movers.mesh)] = {common};
    movers.mesh.push_back(worker);
  }
  movers_.emplace(group_.pool(), movers).each("plan_copy", std::move(arguments)).get();
  const int64_t size = placement.layout.pp * placement.layout.tp;
  for (auto first = placement.mesh.begin(); first != placement.mesh.end(); first += size) {
    spec::Placement replica = placement;
    replica.mesh.assign(first, first + size);
    replica.layout.dp = 1;
    replicas_.emplace_back(model, name_, replica);
  }
}

void Mirror::add_tokenizer(const std::string& tokenizer) const {
  group_.all("add_tokenizer", {tokenizer}).get();
}

void Mirror::make_room() const {
  model_.offload(movers_ ? std::vector<int64_t>() : group_.placement().mesh);
}

void Mirror::refresh() {
  if (!movers_ || version_ == model_.version()) return;
  const Json arguments = {{"model", name_}, {"version", model_.version()}};
  movers_->all("reshard", {arguments}).get();
  group_.all("finish_loading", {arguments}).get();
  version_ = model_.version();
}

void Mirror::load(const model::Source& weights, int64_t version) {
  if (version_ == model::no_version) refresh();  // which makes the copy on the workers
  for (HostedModel& replica : replicas_) replica.load(weights, version);
  version_ = version;
}

void Mirror::release() {
  if (!movers_ || !layout().offload) return;
  version_ = model::no_version;
  std::ignore = group_.all("release", {{{"model", name_}}});
}

control::Calls mirror_calls(Host& host) {
  const auto movers = std::make_shared<std::map<std::string, Mover>>();
  control::Calls calls;
  calls["plan_copy"] = [&host, movers](control::Request& request) {
    (*movers)[request.arguments().at("model")] = make_mover(host, request.arguments());
  };
  calls["reshard"] = [&host, movers](control::Request& request) {
    move_weights(host, movers->at(request.arguments().at("model")), request);
  };
  calls["release"] = [&host](control::Request& request) { host.model(request).decoder.reset(); };
  calls["add_tokenizer"] = [&host](control::Request& request) {
    host.decode = host.platform.open_tokenizer(request.arguments());
  };
  return calls;
}

}  // namespace rollmesh::calls
