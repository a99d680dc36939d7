#include "calls/score_queue.h"

#include <algorithm>

#include "calls/group_transfer.h"

namespace rollmesh::calls {

struct ScoreQueue::Command {
  std::map<int64_t, control::WorkerGroup::Share> shares;
  std::vector<int64_t> tokens;  // of each replica of the ep group
  std::vector<schema::ResultRef> inputs;
  int64_t groups = 0;
  std::unique_ptr<control::Future> future;  // null until the command is sent
  std::mutex receiving;                     // guards `responses`
  std::vector<control::Response> responses;
};

ScoreQueue::ScoreQueue(control::WorkerGroup workers, std::string name, Json arguments,
                       int64_t max_tokens)
    : workers_(std::move(workers)),
      name_(std::move(name)),
      arguments_{std::move(arguments)},
      max_tokens_(max_tokens),
      balancer_(workers_.replicas() / workers_.mesh().shape.ep),
      unsent_(workers_.replicas() / workers_.mesh().shape.ep) {}

ScoreQueue::Handle ScoreQueue::add(const schema::Group& group) {
  const int64_t ep = workers_.mesh().shape.ep;
  const int64_t tokens = std::max<int64_t>(1, group.count_tokens());
  Json item = encode_group(group);
  const std::scoped_lock lock(mutex_);
  const int64_t ep_group = balancer_.assign(tokens);
  std::shared_ptr<Command> command = unsent_[ep_group].lock();
  if (!command) {
    unsent_[ep_group] = command = std::make_shared<Command>();
    command->tokens.resize(ep);
    for (int64_t index = 0; index < ep; ++index)
      command->shares.try_emplace((ep_group * ep) + index);
  }
  const auto lightest = std::ranges::min_element(command->tokens);
  *lightest += tokens;
  auto& [items, slots] = command->shares.at((ep_group * ep) + (lightest - command->tokens.begin()));
  items.push_back(std::move(item));
  const int64_t slot = slots.emplace_back(command->groups++);
  std::ranges::move(group.list_results(), std::back_inserter(command->inputs));
  // The next group is taken to be as long as this one.
  const int64_t least = std::ranges::min(command->tokens);
  if (least > 0 && least + tokens > max_tokens_) send(ep_group);
  return {command, slot};
}

void ScoreQueue::flush() {
  const std::scoped_lock lock(mutex_);
  send_all();
}

bool ScoreQueue::is_done(const Handle& handle, Seconds timeout) {
  return start(handle).is_done(timeout);
}

control::Response ScoreQueue::take(const Handle& handle, const CancelCheck& check) {
  Command& command = *handle.command;
  const std::scoped_lock lock(command.receiving);
  if (command.responses.empty()) command.responses = start(handle).get(check);
  return std::move(command.responses.at(handle.slot));
}

void ScoreQueue::send(int64_t ep_group) {
  const std::shared_ptr<Command> command = unsent_[ep_group].lock();
  if (!command) return;
  command->future = std::make_unique<control::Future>(
      workers_.run_shares(name_, arguments_, command->shares, std::move(command->inputs)));
  command->shares.clear();
  unsent_[ep_group].reset();
}

void ScoreQueue::send_all() {
  for (int64_t ep_group = 0; ep_group < std::ssize(unsent_); ++ep_group) send(ep_group);
}

control::Future& ScoreQueue::start(const Handle& handle) {
  const std::scoped_lock lock(mutex_);
  if (!handle.command->future) send_all();
  return *handle.command->future;
}

}  // namespace rollmesh::calls
