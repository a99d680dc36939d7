#include "calls/scorer.h"

#include <mutex>

#include "calls/group_transfer.h"
#include "calls/wire.h"
#include "train/scorer.h"

namespace rollmesh::calls {

// One command for the replicas of an ep group, each of which scores a group. It is thread-safe,
// because one task of a graph submits groups while another waits for their scores.
class ScoreCommand {
 public:
  ScoreCommand(control::WorkerGroup workers, std::string name, const Json& arguments,
               int64_t ep_group)
      : workers_(std::move(workers)),
        name_(std::move(name)),
        first_replica_(ep_group * workers_.mesh().shape.ep),
        arguments_(workers_.mesh().shape.ep, control::Message{arguments}) {
    for (control::Message& each : arguments_) each.body["group"] = encode_group({});
  }

  // Gives the group to the next replica and returns its slot, unless the command has been sent.
  std::optional<int64_t> add(const schema::Group& group) {
    const std::scoped_lock lock(sending_);
    if (future_) return std::nullopt;
    const int64_t slot = groups_++;
    arguments_[slot].body["group"] = encode_group(group);
    std::ranges::move(group.list_results(), std::back_inserter(inputs_));
    if (groups_ == std::ssize(arguments_)) send();
    return slot;
  }

  bool is_done(Seconds timeout) { return future().is_done(timeout); }

  schema::Scores take(int64_t slot, const CancelCheck& check) {
    const std::scoped_lock lock(receiving_);
    if (responses_.empty()) responses_ = future().get(check);
    return responses_.at(slot).value.body;
  }

 private:
  control::Future& send() {
    return future_.emplace(
        workers_.run_on_replicas(first_replica_, name_, std::move(arguments_), std::move(inputs_)));
  }

  control::Future& future() {
    const std::scoped_lock lock(sending_);
    return future_ ? *future_ : send();
  }

  control::WorkerGroup workers_;
  std::string name_;
  int64_t first_replica_;
  std::mutex sending_;  // guards the next four members
  std::vector<control::Message> arguments_;
  std::vector<schema::ResultRef> inputs_;
  int64_t groups_ = 0;
  std::optional<control::Future> future_;
  std::mutex receiving_;
  std::vector<control::Response> responses_;
};

schema::Scores PendingScores::get(const CancelCheck& check) { return command_->take(slot_, check); }

std::optional<schema::Scores> PendingScores::poll(Seconds timeout) {
  return command_->is_done(timeout) ? std::optional(get({})) : std::nullopt;
}

Scorer::Scorer(const WeightReplica& replica, const model::Distribution& distribution)
    : workers_(replica.group()),
      command_name_("score"),
      arguments_({{"model", replica.name()},
                  {"options", replica.options()},
                  {"distribution", distribution}}) {}

Scorer::Scorer(control::WorkerPool& pool, const std::string& classifier,
               const schema::Placement& placement)
    : workers_(pool, placement), command_name_("classify"), arguments_({{"model", classifier}}) {
  workers_.run_on_all("open_classifier", {arguments_}).get();
}

PendingScores Scorer::submit(const schema::Group& group) {
  for (std::shared_ptr<ScoreCommand> command = newest_.lock();;) {
    if (const std::optional<int64_t> slot = command ? command->add(group) : std::nullopt)
      return {command, *slot};
    newest_ = command = std::make_shared<ScoreCommand>(workers_, command_name_, arguments_,
                                                       balancer_.assign(group.count_tokens()));
  }
}

control::CommandHandlers scorer_handlers(WorkerState& state) {
  const auto classifiers = std::make_shared<std::map<std::string, Classify>>();
  control::CommandHandlers handlers;
  handlers["score"] = [&state](control::Command& command) {
    const Json& arguments = command.arguments();
    command.respond(
        {train::score(state.shard(command), arguments.at("options"), arguments.at("distribution"),
                      decode_group(state, arguments.at("group")), &state.mask_store)});
  };
  handlers["open_classifier"] = [&state, classifiers](control::Command& command) {
    const std::string name = command.arguments().at("model");
    (*classifiers)[name] = state.hooks.open_classifier(name);
  };
  handlers["classify"] = [&state, classifiers](control::Command& command) {
    std::vector<std::vector<schema::TokenId>> sequences;
    for (schema::Sample& sample : decode_group(state, command.arguments().at("group")).samples) {
      sequences.push_back(std::move(sample.tokens));
    }
    command.respond({classifiers->at(command.arguments().at("model"))(sequences)});
  };
  return handlers;
}

}  // namespace rollmesh::calls
