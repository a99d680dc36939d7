#include "calls/weight_replica.h"

#include "calls/wire.h"
#include "model/weights/reshard.h"

namespace rollmesh::calls {
namespace {

// A worker's part in keeping a copy fresh.
struct Mover {
  std::string source;
  std::vector<schema::ReshardRoute> routes;
  std::function<std::shared_ptr<model::Model>()> make_copy;  // null if it only sends
};

Mover make_mover(WorkerState& host, const Json& arguments) {
  Mover mover = {arguments.at("source"), arguments.at("routes")};
  const schema::Placement placement = arguments.at("placement");
  if (!placement.mesh.has(host.worker.rank())) return mover;
  host.models.insert_or_assign(arguments.at("model"),
                               LocalModel{.offload = model::Offloader(host.kernels)});
  mover.make_copy = [&host, team = host.join(placement, true), base = host.base(arguments),
                     model = arguments.at("spec").get<schema::ModelSpec>(),
                     storage = model::StorageOptions{.bfloat16 = arguments.at("bfloat16")}] {
    return model::make_model(model, host.kernels, storage, team, base);
  };
  return mover;
}

void move_weights(WorkerState& host, const Mover& mover, const control::Command& request) {
  std::vector<model::Tensor> to;
  if (mover.make_copy) {
    std::shared_ptr<model::Model>& copy = host.model(request).decoder;
    if (!copy) copy = mover.make_copy();
    copy->weights().begin_loading();
    to = copy->weights().resident();
  }
  const auto source = host.models.find(mover.source);
  if (source == host.models.end()) {
    model::reshard(mover.routes, {}, to, host.worker);
    return;
  }
  const auto& [decoder, optimizer, offload, reuse_tokens, memo] = source->second;
  model::reshard(mover.routes, offload.readable(decoder->weights().resident()), to, host.worker);
  offload.release_pages();
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion): a base has no base
WeightReplica::WeightReplica(const DistributedModel& model, const std::string& call,
                             const schema::Placement& placement, bool lags)
    : model_(model), group_(model.group().pool(), placement), name_(model.name()) {
  const schema::Placement& source = model.group().placement();
  if (!lags && schema::can_share_weights(placement, source)) return;
  name_ += " for " + call;
  Json common = {{"model", name_},
                 {"source", model.name()},
                 {"spec", model.spec()},
                 {"bfloat16", model.is_bfloat16()},
                 {"placement", placement}};
  if (model.base() != nullptr) {
    WeightReplica base(*model.base(), call, placement);
    base.sync();
    common["base"] = base.name();
  }
  // A stage may have no adapter to receive.
  std::map<int64_t, std::vector<schema::ReshardRoute>> routes;
  for (const int64_t worker : placement.mesh.ranks) routes.try_emplace(worker);
  for (const schema::ReshardRoute& route :
       schema::plan_reshard(model.spec(), source, placement, group_.pool().hosts())) {
    for (const int64_t worker : std::set{route.sender, route.receiver})
      routes[worker].push_back(route);
  }
  std::vector<int64_t> movers;
  std::map<int64_t, control::Message> arguments;
  for (const auto& [worker, own] : routes) {
    common["routes"] = own;
    arguments[std::ssize(movers)] = {common};
    movers.push_back(worker);
  }
  movers_.emplace(group_.pool(), schema::Placement{schema::data_parallel_mesh(movers)})
      .run_on_each("plan_copy", std::move(arguments))
      .get();
  for (int64_t index = 0; index < placement.mesh.shape.dp; ++index) {
    schema::Placement replica = placement;
    replica.mesh = placement.mesh.replica(index);
    replicas_.emplace_back(model, name_, replica);
  }
}

void WeightReplica::add_tokenizer(const std::string& tokenizer) const {
  group_.run_on_all("add_tokenizer", {tokenizer}).get();
}

void WeightReplica::offload_source() const {
  model_.offload(movers_ ? std::vector<int64_t>() : group_.mesh().ranks);
}

void WeightReplica::sync() {
  if (!movers_ || version_ == model_.version()) return;
  const Json arguments = {{"model", name_}, {"version", model_.version()}};
  movers_->run_on_all("reshard", {arguments}).get();
  group_.run_on_all("finish_loading", {arguments}).get();
  version_ = model_.version();
}

void WeightReplica::load(const model::StateDict& weights, int64_t version) {
  if (version_ == model::no_version) sync();  // which makes the copy on the workers
  for (DistributedModel& replica : replicas_) replica.load(weights, version);
  version_ = version;
}

void WeightReplica::release() {
  if (!movers_ || !options().offload) return;
  version_ = model::no_version;
  std::ignore = group_.run_on_all("release", {{{"model", name_}}});
}

control::CommandHandlers weight_replica_handlers(WorkerState& host) {
  const auto movers = std::make_shared<std::map<std::string, Mover>>();
  control::CommandHandlers calls;
  calls["plan_copy"] = [&host, movers](control::Command& request) {
    (*movers)[request.arguments().at("model")] = make_mover(host, request.arguments());
  };
  calls["reshard"] = [&host, movers](control::Command& request) {
    move_weights(host, movers->at(request.arguments().at("model")), request);
  };
  calls["release"] = [&host](control::Command& request) { host.model(request).decoder.reset(); };
  calls["add_tokenizer"] = [&host](control::Command& request) {
    host.decode = host.platform.open_tokenizer(request.arguments());
  };
  return calls;
}

}  // namespace rollmesh::calls
