#include "calls/weight_replica.h"

#include "calls/wire.h"
#include "model/weights/reshard.h"

namespace rollmesh::calls {
namespace {

// What one worker sends and receives each time a copy is synced.
struct ReshardRole {
  std::string source;  // the name of the model that is copied
  std::vector<schema::ReshardRoute> routes;
  std::function<std::shared_ptr<model::Model>()> make_copy;  // null on a worker that only sends
};

ReshardRole make_reshard_role(WorkerState& state, const Json& arguments) {
  ReshardRole role = {arguments.at("source"), arguments.at("routes")};
  const schema::Placement placement = arguments.at("placement");
  if (!placement.mesh.has(state.worker.rank())) return role;
  state.models.insert_or_assign(arguments.at("model"),
                                LocalModel{.offloader = model::Offloader(state.kernels)});
  role.make_copy = [&state, parallel = state.make_parallel_context(placement, /*without_dp=*/true),
                    base = state.base_model(arguments),
                    model = arguments.at("spec").get<schema::ModelSpec>(),
                    storage = model::StorageOptions{.bfloat16 = arguments.at("bfloat16")}] {
    return model::make_model(model, state.kernels, storage, parallel, base,
                             state.hooks.open_module);
  };
  return role;
}

void reshard_weights(WorkerState& state, const ReshardRole& role, const control::Command& command) {
  model::FlatWeights to;
  if (role.make_copy) {
    std::shared_ptr<model::Model>& copy = state.local_model(command).shard;
    if (!copy) copy = role.make_copy();
    copy->weights().begin_loading();
    to = copy->weights().resident();
  }
  const auto source = state.models.find(role.source);
  if (source == state.models.end()) {
    model::reshard(role.routes, {}, to, state.worker);
    return;
  }
  const model::Offloader& offloader = source->second.offloader;
  model::FlatWeights from = source->second.shard->weights().resident();
  for (kernels::Parameter& flat : from) {
    flat = flat.map([&](const model::Tensor& tensor, int64_t /*unit*/) {
      return offloader.readable({tensor}).front();
    });
  }
  model::reshard(role.routes, from, to, state.worker);
  offloader.release_pages();
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion): a base has no base
WeightReplica::WeightReplica(const DistributedModel& model, const std::string& call,
                             const schema::Placement& placement, bool may_be_stale)
    : model_(model), group_(model.group().pool(), placement), name_(model.name()) {
  const schema::Placement& source = model.group().placement();
  if (!may_be_stale && schema::can_share_weights(placement, source)) return;
  name_ += " for " + call;
  Json common = {{"model", name_},
                 {"source", model.name()},
                 {"spec", model.spec()},
                 {"bfloat16", model.is_bfloat16()},
                 {"placement", placement}};
  if (model.base() != nullptr) {
    base_ = std::make_unique<WeightReplica>(*model.base(), call, placement);
    base_->sync();
    common["base"] = base_->name();
  }
  // Every worker of the copy takes part, even one without routes: with LoRA, a pipeline stage may
  // have no adapter to receive.
  std::map<int64_t, std::vector<schema::ReshardRoute>> routes;
  for (const int64_t worker : placement.mesh.ranks) routes.try_emplace(worker);
  for (const schema::ReshardRoute& route :
       schema::plan_reshard(model.spec(), source, placement, group_.pool().hosts())) {
    for (const int64_t worker : std::set{route.sender, route.receiver})
      routes[worker].push_back(route);
  }
  std::vector<int64_t> ranks;
  std::map<int64_t, control::Message> arguments;
  for (const auto& [worker, worker_routes] : routes) {
    common["routes"] = worker_routes;
    arguments[std::ssize(ranks)] = {common};
    ranks.push_back(worker);
  }
  reshard_group_.emplace(group_.pool(), schema::Placement{schema::data_parallel_mesh(ranks)})
      .run_on_each("plan_copy", std::move(arguments))
      .get();
  copy_ = std::make_unique<DistributedModel>(model, name_, placement);
}

void WeightReplica::add_tokenizer(const std::string& tokenizer) const {
  group_.run_on_all("add_tokenizer", {tokenizer}).get();
}

void WeightReplica::offload_source() const {
  model_.offload(reshard_group_ ? std::vector<int64_t>() : group_.mesh().ranks);
}

void WeightReplica::sync() {
  if (!reshard_group_ || version_ == model_.version()) return;
  const Json arguments = {{"model", name_}, {"version", model_.version()}};
  reshard_group_->run_on_all("reshard", {arguments}).get();
  group_.run_on_all("finish_loading", {arguments}).get();
  version_ = model_.version();
}

model::StateDict WeightReplica::weights() const {
  if (!copy_) throw std::logic_error("the call has no copy of the weights");
  return copy_->weights();
}

void WeightReplica::load(const model::StateDict& weights, int64_t version,
                         const CancelCheck& check) {
  if (version_ == model::no_version) sync();  // allocates the copy on the workers
  if (copy_) copy_->load(weights, version, check);
  version_ = version;
}

void WeightReplica::release() {
  if (!reshard_group_ || !options().offload) return;
  version_ = model::no_version;
  std::ignore = group_.run_on_all("release", {{{"model", name_}}});
}

// NOLINTNEXTLINE(misc-no-recursion): a base has no base
void WeightReplica::unload() const {
  if (reshard_group_) reshard_group_->run_on_all("forget_copy", {{{"model", name_}}}).get();
  if (base_) base_->unload();
}

control::CommandHandlers weight_replica_handlers(WorkerState& state) {
  const auto roles = std::make_shared<std::map<std::string, ReshardRole>>();
  control::CommandHandlers handlers;
  handlers["plan_copy"] = [&state, roles](control::Command& command) {
    (*roles)[command.arguments().at("model")] = make_reshard_role(state, command.arguments());
  };
  handlers["reshard"] = [&state, roles](control::Command& command) {
    reshard_weights(state, roles->at(command.arguments().at("model")), command);
  };
  handlers["release"] = [&state](control::Command& command) {
    state.local_model(command).shard.reset();
  };
  handlers["forget_copy"] = [&state, roles](control::Command& command) {
    const std::string name = command.arguments().at("model");
    roles->erase(name);
    state.models.erase(name);
  };
  handlers["add_tokenizer"] = [&state](control::Command& command) {
    state.tokenizer = state.hooks.open_tokenizer(command.arguments());
  };
  return handlers;
}

}  // namespace rollmesh::calls
