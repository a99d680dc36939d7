#include "serve/language_stage.h"

#include "calls/wire.h"
#include "serve/kv_transfer.h"
#include "serve/stage_runtime.h"

namespace rollmesh::serve {
namespace {

using generate::KvTransferRole;
using generate::SchedulerOutput;

generate::GenerationRequest read_order(const ReplicaCommand& order, KvTransferRole kv_role) {
  const Json& request = order.metadata;
  const auto sampling = std::make_shared<generate::SamplingParams>(
      request.at("sampling").get<generate::SamplingParams>());
  generate::GenerationRequest result = {
      .group = {.prompt = {.tokens = request.at("prompt")},
                .samples = std::vector<schema::Sample>(sampling->samples)},
      .sampling = sampling,
      .has_ended = std::vector<bool>(sampling->samples),
      .adapter = request.at("adapter"),
      .kv_role = kv_role,
      .cache_scope = request.at("cache_scope")};
  for (const Json& report : order.reports) {
    const std::size_t index = report.at(0);
    schema::Sample& sample = result.group.samples.at(index);
    sample.tokens.push_back(report.at(1));
    sample.mask.push_back(true);
    result.has_ended[index] = !report.at(3).is_null();
  }
  return result;
}

class Stage final : public generate::ServingHooks {
 public:
  Stage(calls::WorkerState& host, control::Command& command)
      : decoder_(host.decoder(command)),
        handover_(command.arguments().at("handover")),
        station_(host.worker, command, decoder_.parallel().tp),
        generator_(decoder_, command.arguments().at("options"),
                   {.distribution = {.banned = command.arguments().at("banned")}}, false,
                   host.decode) {
    for (const std::string name : command.arguments().at("adapters"))
      adapters_.push_back(&host.models.at(name).decoder->adapter());
  }

  void run() { generator_.serve(*this, adapters_); }

  void poll_requests(bool is_running) override {
    station_.set_kv_pages(generator_.pages_in_use());
    for (const ReplicaCommand& order : station_.receive(is_running)) {
      if (order.cancels) {
        generator_.cancel(order.visit);
      } else {
        add(order);
      }
    }
  }

  void on_start(int64_t request, int64_t known) override {
    station_.mark_started(request);
    prompts_.at(request).known += known;
  }

  void on_token(int64_t request, int64_t index, const schema::Sample& sample, bool ends,
                const model::TokenValues& alternatives) override {
    const char* finish = sample.finish == schema::FinishReason::stop ? "stop" : "length";
    station_.report(request, Json::array({index, sample.tokens.back(), sample.log_probs.back(),
                                          ends ? Json(finish) : Json(), alternatives}));
  }

  void on_kv_imported(int64_t request) override { station_.release_input(request); }

  void on_finish(int64_t request, Outcome ending) override {
    const Prompt prompt = prompts_.extract(request).mapped();
    const Json metadata = {{"cached_tokens", prompt.known}};
    switch (ending) {
      case Outcome::done:
        station_.end(request, ReplicaUpdate::Kind::done, metadata);
        break;
      case Outcome::handed_over:
        station_.pass_to_next_stage(request, metadata, count_kv_bytes(decoder_, prompt.tokens));
        break;
      case Outcome::cancelled:
        station_.end(request, ReplicaUpdate::Kind::cancelled);
        break;
      case Outcome::not_finite:
        station_.end(request, ReplicaUpdate::Kind::failed,
                     "the model's logits are not finite. Check its weights.");
    }
  }

  void import_kv(const SchedulerOutput::KvTransfer& move, const model::KvCache& cache) override {
    write_kv(decoder_, cache, move.slots, station_.take_input(move.request));
  }

  void export_kv(const SchedulerOutput::KvTransfer& move, const model::KvCache& cache) override {
    station_.store_output(move.request, read_kv(decoder_, cache, move.slots));
  }

 private:
  struct Prompt {
    int64_t tokens = 0;
    int64_t known = 0;
  };

  void add(const ReplicaCommand& order) {
    generate::GenerationRequest read = read_order(order, handover_);
    const Prompt prompt = {std::ssize(read.group.prompt.tokens),
                           order.metadata.value("cached_tokens", 0)};
    // Its replica was lost between the last token and the end.
    if (std::ranges::count(read.has_ended, false) == 0) {
      station_.end(order.visit, ReplicaUpdate::Kind::done, {{"cached_tokens", prompt.known}});
      return;
    }
    try {
      generator_.add(order.visit, std::move(read));
      prompts_[order.visit] = prompt;
    } catch (const InputError& error) {
      station_.end(order.visit, ReplicaUpdate::Kind::refused, error.what());
    }
  }

  const model::Model& decoder_;
  KvTransferRole handover_;
  StageRuntime station_;
  generate::Generator generator_;
  std::vector<const model::Adapter*> adapters_;
  std::map<int64_t, Prompt> prompts_;  // by visit
};

}  // namespace

StageProgram make_language_program(const calls::DistributedModel& model,
                                   const std::vector<const calls::DistributedModel*>& adapters,
                                   const LanguageStageConfig& language) {
  const schema::Placement& placement = model.group().placement();
  model.group().run_on_all("add_tokenizer", {language.tokenizer}).get();
  std::vector<std::string> names;
  for (const calls::DistributedModel* adapter : adapters) names.push_back(adapter->name());
  StageProgram program = {model.group(),
                          "serve",
                          {{"model", model.name()},
                           {"adapters", names},
                           {"options", placement.options},
                           {"handover", language.kv_role},
                           {"banned", language.banned}}};
  for (const int64_t worker : placement.mesh.ranks)
    program.input_names.push_back(
        name_kv_tensors(model.spec(), schema::find_shard(model.spec(), placement.mesh, worker)));
  return program;
}

control::CommandHandlers language_stage_handlers(calls::WorkerState& host) {
  return {{"serve", [&](control::Command& request) { Stage(host, request).run(); }}};
}

}  // namespace rollmesh::serve
