#include "calls/generation_service.h"

#include "calls/generate_task.h"
#include "calls/token_reports.h"
#include "calls/wire.h"

// The controller sends a replica [id, request, reports] to start a request, [id] to cancel it, and
// [] to end the command. After each pass, the replica sends a list of [id, kind, value, mask].
namespace rollmesh::calls {
namespace {

// One worker's part of an open `GenerationService`.
class RequestLoop final : public generate::ServingHooks {
 public:
  RequestLoop(WorkerState& state, control::Command& command)
      : command_(command),
        model_(state.shard(command)),
        generator_(model_, command.arguments().at("options"),
                   {.distribution = {.banned = command.arguments().at("banned")}},
                   command.arguments().at("trains"), state.tokenizer) {
    prepare_generator(state, command, command.arguments().at("trains"), generator_);
  }

  void run() { generator_.serve(*this, {}); }

  bool poll_requests(bool is_running) override {
    const model::ParallelContext& parallel = model_.parallel();
    if (!updates_.empty()) command_.send_to_controller({std::exchange(updates_, Json::array())});
    Json messages = Json::array();
    for (control::Message& message :
         command_.receive_from_controller(is_running ? Seconds(0) : generator_.idle_wait()))
      messages.push_back(std::move(message.body));
    const std::vector<Json> gathered = parallel.tp.all_gather_json(std::move(messages));
    for (const Json& message : gathered.front()) {
      if (message.empty()) is_open_ = false;
      if (message.size() == 1) generator_.cancel(message[0]);
      if (message.size() == 3) add(message[0], read_request(message[1], message[2]));
    }
    return parallel.should_continue(is_open_, parallel.ep);
  }

  void on_start(int64_t request, int64_t cached_tokens) override {
    cached_tokens_[request] = cached_tokens;
  }

  void on_token(int64_t request, const generate::TokenOutput& output) override {
    updates_.push_back(Json::array({request, "report", make_report(output),
                                    output.mask != nullptr ? Json(*output.mask) : Json()}));
  }

  void on_finish(int64_t request, Outcome outcome) override {
    if (outcome == Outcome::not_finite) generate::throw_not_finite(model_);
    if (outcome == Outcome::done)
      end(request, "done", {{"cached_tokens", cached_tokens_[request]}});
    cached_tokens_.erase(request);
  }

 private:
  void add(int64_t id, generate::GenerationRequest request) {
    try {
      generator_.add(id, std::move(request));
    } catch (const InputError& error) {
      end(id, "refused", error.what());
    }
  }

  void end(int64_t request, const char* kind, Json value) {
    updates_.push_back(Json::array({request, kind, std::move(value), nullptr}));
  }

  control::Command& command_;
  const model::Model& model_;
  generate::Generator generator_;
  bool is_open_ = true;
  Json updates_ = Json::array();
  std::map<int64_t, int64_t> cached_tokens_;  // by request
};

void append_report(std::vector<schema::Sample>& samples, const Json& report, const Json& mask,
                   int64_t version) {
  if (report.at(0) == generate::prompt_index) return;
  schema::Sample& sample = samples.at(report.at(0));
  sample.tokens.push_back(report.at(1));
  sample.mask.push_back(true);
  sample.log_probs.push_back(report.at(2));
  sample.versions.push_back(version);
  if (!mask.is_null()) sample.sampling_masks.push_back(mask);
  if (report.at(3) == "stop") sample.finish = schema::FinishReason::stop;
}

void truncate(schema::Sample& sample, int64_t length) {
  if (length >= std::ssize(sample.tokens)) return;
  sample.tokens.resize(length);
  sample.mask.resize(length);
  sample.log_probs.resize(length);
  sample.versions.resize(length);
  if (!sample.sampling_masks.empty()) sample.sampling_masks.resize(length);
}

}  // namespace

void GenerationService::open() {
  const std::scoped_lock lock(mutex_);
  if (command_) return;
  version_ = sampler_.version();
  const Json arguments = {{"model", sampler_.name()},
                          {"version", version_},
                          {"options", sampler_.options()},
                          {"banned", banned_},
                          {"trains", trains_}};
  command_ = sampler_.group().run_on_replicas("generate_requests", {arguments});
  for (const auto& [id, request] : requests_) {
    if (request.is_running) start(id, request);
  }
  receiver_ = std::jthread([this](const std::stop_token& stop) {
    constexpr Seconds tick{0.1};
    try {
      for (int64_t seen = 0; !stop.stop_requested();) {
        seen = sampler_.group().pool().wait_for_activity(seen, tick);
        const std::scoped_lock receiving(mutex_);
        while (command_) {
          const std::optional<control::Response> response = command_->poll();
          if (!response) break;
          if (response->slot == control::worker_message_slot) record(response->value.body);
        }
      }
    } catch (const std::exception& error) {
      // If the pool has failed already, the run reports that first failure.
      sampler_.group().pool().abort(error.what());
    }
  });
}

void GenerationService::close() {
  receiver_.request_stop();
  {
    const std::scoped_lock lock(mutex_);
    if (!command_) return;
    // Unlike the cancellation that follows, this message wakes a replica that is idle.
    for (int64_t replica = 0; replica < sampler_.group().replicas(); ++replica)
      command_->send_to_worker(sampler_.group().leader(replica), {Json::array()});
    command_.reset();
  }
  receiver_ = {};
}

int64_t GenerationService::submit(Json request) {
  const std::size_t samples = request.at("sampling").at("samples");
  const std::scoped_lock lock(mutex_);
  const Request& added = requests_[next_id_] = {.body = std::move(request),
                                                .samples = std::vector<schema::Sample>(samples)};
  start(next_id_, added);
  return next_id_++;
}

void GenerationService::cancel(int64_t request) {
  const std::scoped_lock lock(mutex_);
  const auto found = requests_.find(request);
  if (found != requests_.end() && std::exchange(found->second.is_running, false))
    send(found->second, Json::array({request}));
}

std::vector<schema::Sample> GenerationService::take_samples(int64_t request,
                                                            const std::vector<int64_t>& lengths) {
  cancel(request);
  const std::scoped_lock lock(mutex_);
  std::vector<schema::Sample> samples = std::move(requests_.at(request).samples);
  requests_.erase(request);
  for (std::size_t index = 0; index < samples.size(); ++index)
    truncate(samples[index], lengths.at(index));
  return samples;
}

void GenerationService::send(const Request& request, Json message) const {
  if (!command_) return;
  command_->send_to_worker(sampler_.group().leader(request.body.at("replica")),
                           {std::move(message)});
}

void GenerationService::start(int64_t id, const Request& request) const {
  if (command_) send(request, Json::array({id, request.body, request.reports}));
}

void GenerationService::record(const Json& updates) {
  std::vector<Event> events;
  for (const Json& update : updates) {
    const auto found = requests_.find(update.at(0));
    if (found == requests_.end() || !found->second.is_running) continue;
    Request& request = found->second;
    const Event& event = events.emplace_back(found->first, update.at(1), update.at(2));
    request.is_running = event.kind == "report";
    if (!request.is_running) continue;
    request.reports.push_back(event.value);
    append_report(request.samples, event.value, update.at(3), version_);
  }
  events_.push(std::move(events));
}

control::CommandHandlers generation_service_handlers(WorkerState& state) {
  return {
      {"generate_requests", [&](control::Command& command) { RequestLoop(state, command).run(); }}};
}

}  // namespace rollmesh::calls
