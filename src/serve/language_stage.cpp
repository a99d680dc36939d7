#include "serve/language_stage.h"

#include "calls/image_encoder.h"
#include "calls/token_reports.h"
#include "calls/wire.h"
#include "serve/kv_transfer.h"
#include "serve/stage_runtime.h"

namespace rollmesh::serve {
namespace {

using generate::KvTransferRole;
using generate::SchedulerOutput;

// One worker's part of a language-model replica. It connects the generator to the router.
class LanguageStage final : public generate::ServingHooks {
 public:
  LanguageStage(calls::WorkerState& state, control::Command& command)
      : state_(state),
        model_(state.shard(command)),
        kv_role_(command.arguments().at("kv_role")),
        channel_(state.worker.tensor_channel()),
        runtime_(state.worker, command, model_.parallel().tp, model_.parallel().ep),
        generator_(model_, command.arguments().at("options"),
                   {.distribution = {.banned = command.arguments().at("banned")}},
                   /*keep_masks=*/false, state.tokenizer) {
    channel_.limit_memory(command.arguments().at("transfer_bytes"));
    for (const std::string name : command.arguments().at("adapters"))
      adapters_.push_back(&state.models.at(name).shard->adapter());
  }

  void run() { generator_.serve(*this, adapters_); }

  bool poll_requests(bool is_running) override {
    runtime_.set_kv_pages(generator_.pages_in_use());
    for (const ReplicaCommand& command : runtime_.receive(is_running)) {
      if (command.cancels) {
        generator_.cancel(command.assignment_id);
      } else {
        add(command);
      }
    }
    return true;
  }

  void on_start(int64_t request, int64_t cached_tokens) override {
    runtime_.mark_started(request);
    prompts_.at(request).cached_tokens += cached_tokens;
  }

  // The first tp rank runs the tower, and the other workers fetch the features from it.
  schema::ResultRef encode_image(int64_t request, int64_t key) override {
    const comm::ProcessGroup& tp = model_.parallel().tp;
    schema::ResultRef features;
    if (tp.rank() == 0) {
      const std::string& file = prompts_.at(request).image_files.at(key);
      features = state_.worker.share_result({.tensors = {state_.encode_image(file)}});
    }
    const Json shared = tp.all_gather_json(Json(features)).front();
    return features ? features : shared.get<schema::ResultRef>();
  }

  void on_token(int64_t request, const generate::TokenOutput& output) override {
    runtime_.report(request, calls::make_report(output));
  }

  void on_kv_imported(int64_t request) override { runtime_.release_input(request); }

  void on_finish(int64_t request, Outcome outcome) override {
    const Prompt prompt = std::move(prompts_.extract(request).mapped());
    const Json metadata = {{"cached_tokens", prompt.cached_tokens}};
    switch (outcome) {
      case Outcome::done:
        runtime_.end(request, ReplicaUpdate::Kind::done, metadata);
        break;
      case Outcome::handed_over:
        runtime_.pass_to_next_stage(request, metadata, count_kv_bytes(model_, prompt.tokens));
        break;
      case Outcome::cancelled:
        runtime_.end(request, ReplicaUpdate::Kind::cancelled);
        break;
      case Outcome::not_finite:
        runtime_.end(request, ReplicaUpdate::Kind::failed,
                     "the model's logits are not finite. Check its weights.");
    }
  }

  void import_kv(const SchedulerOutput::KvTransfer& transfer,
                 const model::KvCache& cache) override {
    write_kv(model_, cache, transfer, runtime_.take_input(transfer.request));
  }

  void export_kv(const SchedulerOutput::KvTransfer& transfer,
                 const model::KvCache& cache) override {
    runtime_.store_output(transfer.request, read_kv(model_, cache, transfer, channel_));
  }

 private:
  struct Prompt {
    int64_t tokens = 0;
    int64_t cached_tokens = 0;  // the tokens that the prefix cache supplied
    calls::ImageFiles image_files;
  };

  void add(const ReplicaCommand& command) {
    generate::GenerationRequest request = calls::read_request(command.metadata, command.reports);
    request.kv_role = kv_role_;
    prompts_[command.assignment_id] = {std::ssize(request.group.prompt.tokens),
                                       command.metadata.value("cached_tokens", 0),
                                       command.metadata.value("image_files", calls::ImageFiles())};
    try {
      generator_.add(command.assignment_id, std::move(request));
    } catch (const InputError& error) {
      prompts_.erase(command.assignment_id);
      runtime_.end(command.assignment_id, ReplicaUpdate::Kind::refused, error.what());
    }
  }

  calls::WorkerState& state_;
  const model::Model& model_;
  KvTransferRole kv_role_;
  comm::TensorChannel& channel_;
  StageRuntime runtime_;
  generate::Generator generator_;
  std::vector<const model::Adapter*> adapters_;
  std::map<int64_t, Prompt> prompts_;  // by request id, which is the router's assignment id
};

}  // namespace

StageProgram make_language_program(const calls::DistributedModel& model,
                                   const std::vector<const calls::DistributedModel*>& adapters,
                                   const LanguageStageConfig& config) {
  const schema::Placement& placement = model.group().placement();
  model.group().run_on_all("add_tokenizer", {config.tokenizer}).get();
  if (!config.image_encoder.empty()) {
    std::vector<int64_t> leaders;
    for (int64_t replica = 0; replica < model.group().replicas(); ++replica)
      leaders.push_back(model.group().leader(replica));
    control::WorkerGroup(model.group().pool(), {.mesh = schema::data_parallel_mesh(leaders)})
        .run_on_all("open_image_encoder", {config.image_encoder})
        .get();
  }
  std::vector<std::string> names;
  for (const calls::DistributedModel* adapter : adapters) names.push_back(adapter->name());
  StageProgram program = {model.group(),
                          "serve",
                          {{"model", model.name()},
                           {"adapters", names},
                           {"options", placement.options},
                           {"kv_role", config.kv_role},
                           {"banned", config.banned},
                           {"transfer_bytes", config.transfer_bytes}}};
  const std::vector<int64_t> ranks = placement.mesh.replica(0).ranks;
  for (const int64_t worker : ranks)
    program.input_names.push_back(
        name_kv_tensors(model.spec(), schema::find_shard(model.spec(), placement.mesh, worker)));
  return program;
}

control::CommandHandlers language_stage_handlers(calls::WorkerState& state) {
  return {{"serve", [&](control::Command& command) { LanguageStage(state, command).run(); }}};
}

}  // namespace rollmesh::serve
