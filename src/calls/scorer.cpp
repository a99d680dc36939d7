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

  control::Response take(int64_t slot, const CancelCheck& check) {
    const std::scoped_lock lock(receiving_);
    if (responses_.empty()) responses_ = future().get(check);
    return std::move(responses_.at(slot));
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

schema::Scores PendingScores::get(const CancelCheck& check) {
  return command_->take(slot_, check).value.body;
}

train::LossStats PendingScores::get_loss(const CancelCheck& check) {
  return command_->take(slot_, check).value.body;
}

schema::ResultRef PendingScores::get_teacher_states(const CancelCheck& check) {
  return command_->take(slot_, check).result;
}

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

Scorer Scorer::for_loss(const WeightReplica& replica, const model::Distribution& distribution,
                        const Json& loss, const DistributedModel* teacher_head) {
  Scorer scorer(replica, distribution);
  scorer.command_name_ = "measure";
  scorer.arguments_["loss"] = loss;
  if (teacher_head != nullptr) scorer.arguments_["teacher_head"] = teacher_head->name();
  return scorer;
}

Scorer Scorer::for_teacher(const WeightReplica& replica) {
  Scorer scorer(replica, {});
  scorer.command_name_ = "teach";
  return scorer;
}

PendingScores Scorer::submit(const schema::Group& group) {
  for (std::shared_ptr<ScoreCommand> command = newest_.lock();;) {
    if (const std::optional<int64_t> slot = command ? command->add(group) : std::nullopt)
      return {command, *slot};
    newest_ = command = std::make_shared<ScoreCommand>(workers_, command_name_, arguments_,
                                                       balancer_.assign(group.count_tokens()));
  }
}

std::vector<PendingScores> Scorer::submit_all(const std::vector<schema::Group>& groups) {
  std::vector<PendingScores> pending;
  for (const schema::Group& group : groups) pending.push_back(submit(group));
  return pending;
}

control::CommandHandlers scorer_handlers(WorkerState& state, train::MakeLoss make_loss) {
  const auto classifiers = std::make_shared<std::map<std::string, Classify>>();
  control::CommandHandlers handlers;
  handlers["score"] = [&state](control::Command& command) {
    const Json& arguments = command.arguments();
    command.respond(
        {train::score(state.shard(command), arguments.at("options"), arguments.at("distribution"),
                      decode_group(state, arguments.at("group")), &state.mask_store)});
  };
  handlers["measure"] = [&state, make_loss](control::Command& command) {
    const Json& arguments = command.arguments();
    const model::Model& model = state.shard(command);
    const std::unique_ptr<train::Loss> loss = make_loss(arguments.at("loss"));
    const schema::Group group = decode_group(state, arguments.at("group"));
    train::LossHead head(model, arguments.at("distribution"), *loss, nullptr,
                         state.teacher_head(arguments));
    fetch_teacher_states(state, group, head);
    command.respond({train::measure(model, arguments.at("options"), *loss, head, group)});
  };
  handlers["teach"] = [&state](control::Command& command) {
    const Json& arguments = command.arguments();
    const model::Tensor states = train::compute_head_inputs(
        state.shard(command), arguments.at("options"), decode_group(state, arguments.at("group")));
    command.respond({}, 0, control::Message{.tensors = {states}});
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
