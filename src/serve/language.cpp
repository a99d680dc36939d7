#include "serve/language.h"

#include "calls/wire.h"
#include "serve/keys.h"
#include "serve/station.h"

namespace rollmesh::serve {
namespace {

using generate::Errand;
using generate::Handover;

generate::Order read_order(const Order& order, Handover handover) {
  const Json& request = order.metadata;
  const auto sampling =
      std::make_shared<generate::Sampling>(request.at("sampling").get<generate::Sampling>());
  generate::Order result = {.group = {.prompt = {.tokens = request.at("prompt")},
                                      .samples = std::vector<spec::Sample>(sampling->samples)},
                            .sampling = sampling,
                            .has_ended = std::vector<bool>(sampling->samples),
                            .adapter = request.at("adapter"),
                            .handover = handover,
                            .cache_scope = request.at("cache_scope")};
  for (const Json& report : order.reports) {
    const std::size_t index = report.at(0);
    spec::Sample& sample = result.group.samples.at(index);
    sample.tokens.push_back(report.at(1));
    sample.mask.push_back(true);
    result.has_ended[index] = !report.at(3).is_null();
  }
  return result;
}

class Stage final : public generate::Attendant {
 public:
  Stage(calls::Host& host, control::Request& command)
      : decoder_(host.decoder(command)),
        handover_(command.arguments().at("handover")),
        station_(host.worker, command, decoder_.team().tp),
        generator_(decoder_, command.arguments().at("layout"),
                   {.distribution = {.banned = command.arguments().at("banned")}}, false,
                   host.decode) {
    for (const std::string name : command.arguments().at("adapters"))
      adapters_.push_back(host.models.at(name).decoder.get());
  }

  void run() { generator_.serve(*this, adapters_); }

  void attend(bool is_running) override {
    station_.set_pages(generator_.pages_in_use());
    for (const Order& order : station_.receive(is_running)) {
      if (order.cancels) {
        generator_.cancel(order.visit);
      } else {
        add(order);
      }
    }
  }

  void begin(int64_t request, int64_t known) override {
    station_.begin(request);
    prompts_.at(request).known += known;
  }

  void hear(int64_t request, int64_t index, const spec::Sample& sample, bool ends,
            const model::Marks& alternatives) override {
    const char* finish = sample.finish == spec::Finish::stop ? "stop" : "length";
    station_.report(request, Json::array({index, sample.tokens.back(), sample.log_probs.back(),
                                          ends ? Json(finish) : Json(), alternatives}));
  }

  void have_imported(int64_t request) override { station_.have_consumed(request); }

  void end(int64_t request, Ending ending) override {
    const Prompt prompt = prompts_.extract(request).mapped();
    const Json metadata = {{"cached_tokens", prompt.known}};
    switch (ending) {
      case Ending::done:
        station_.end(request, Update::Kind::done, metadata);
        break;
      case Ending::handed_over:
        station_.pass(request, metadata, count_key_bytes(decoder_, prompt.tokens));
        break;
      case Ending::cancelled:
        station_.end(request, Update::Kind::cancelled);
        break;
      case Ending::not_finite:
        station_.end(request, Update::Kind::failed,
                     "the model's logits are not finite. Check its weights.");
    }
  }

  void import_keys(const Errand::Move& move, const model::Cache& cache) override {
    write_keys(decoder_, cache, move.slots, station_.take(move.request));
  }

  void export_keys(const Errand::Move& move, const model::Cache& cache) override {
    station_.keep(move.request, read_keys(decoder_, cache, move.slots));
  }

 private:
  struct Prompt {
    int64_t tokens = 0;
    int64_t known = 0;
  };

  void add(const Order& order) {
    generate::Order read = read_order(order, handover_);
    const Prompt prompt = {std::ssize(read.group.prompt.tokens),
                           order.metadata.value("cached_tokens", 0)};
    // Its replica was lost between the last token and the end.
    if (std::ranges::count(read.has_ended, false) == 0) {
      station_.end(order.visit, Update::Kind::done, {{"cached_tokens", prompt.known}});
      return;
    }
    try {
      generator_.add(order.visit, std::move(read));
      prompts_[order.visit] = prompt;
    } catch (const InputError& error) {
      station_.end(order.visit, Update::Kind::refused, error.what());
    }
  }

  const model::Decoder& decoder_;
  Handover handover_;
  Station station_;
  generate::Generator generator_;
  std::vector<const model::Decoder*> adapters_;
  std::map<int64_t, Prompt> prompts_;  // by visit
};

}  // namespace

Program make_language_program(const calls::HostedModel& model,
                              const std::vector<const calls::HostedModel*>& adapters,
                              const Language& language) {
  const spec::Placement& placement = model.group().placement();
  model.group().all("add_tokenizer", {language.tokenizer}).get();
  std::vector<std::string> names;
  for (const calls::HostedModel* adapter : adapters) names.push_back(adapter->name());
  Program program = {model.group(),
                     "serve",
                     {{"model", model.name()},
                      {"adapters", names},
                      {"layout", placement.layout},
                      {"handover", language.handover},
                      {"banned", language.banned}}};
  for (const int64_t worker : placement.mesh)
    program.wanted.push_back(name_keys(spec::find_shard(model.model(), placement, worker)));
  return program;
}

control::Calls language_calls(calls::Host& host) {
  return {{"serve", [&](control::Request& request) { Stage(host, request).run(); }}};
}

}  // namespace rollmesh::serve
