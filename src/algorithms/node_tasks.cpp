#include "algorithms/node_tasks.h"

#include <algorithm>
#include <cmath>

#include "algorithms/step_tasks.h"
#include "base/error.h"
#include "calls/scorer.h"
#include "schema/episode.h"

namespace rollmesh::algorithms {
namespace {

namespace items = schema::items;
using dataflow::Ports;
using schema::GraphNode;
using schema::NodeKind;
using TaskPtr = std::unique_ptr<dataflow::Task>;

// The samples that wait for a reply, keyed by the prompt's row and the sample's index in its group.
using PendingTurns = std::map<std::pair<int64_t, int64_t>, calls::PendingTurn>;

TaskPtr read_batches(const RunCallbacks& callbacks) {
  return dataflow::make_task([&callbacks](Ports& ports) {
    if (std::optional<schema::Batch> batch = callbacks.next_batch()) {
      ports.emit(items::batch, std::move(*batch));
    } else {
      ports.finish();
    }
  });
}

// Takes the place of `calls::GenerateTask` if agents sample the groups.
TaskPtr collect_agent_groups(const RunCallbacks& callbacks, bool takes_credits) {
  return dataflow::make_task([&callbacks, takes_credits, emitted = int64_t{0},
                              watch = std::optional<Stopwatch>()](Ports& ports) mutable {
    const auto& batch = ports.peek<schema::Batch>(items::batch);
    if (!watch) watch.emplace();
    std::optional<schema::Group> group = callbacks.receive_group(batch.step);
    if (!group) return;
    group->step = batch.step;
    group->batch_size = std::ssize(batch.groups);
    group->generate_seconds = std::exchange(*watch, {}).seconds();
    ports.emit(items::group, std::move(*group));
    if (++emitted < std::ssize(batch.groups)) return;
    emitted = 0;
    watch.reset();
    ports.drop(items::batch);
    if (takes_credits) ports.drop(items::weights);
  });
}

TaskPtr request_reply(const RunCallbacks& callbacks, std::shared_ptr<PendingTurns> turns) {
  return dataflow::make_task([&callbacks, turns = std::move(turns)](Ports& ports) {
    auto pending = ports.take<calls::PendingTurn>(items::turn);
    callbacks.request_reply(pending.turn);
    const std::pair key = {pending.turn.row, pending.turn.sample};
    turns->emplace(key, std::move(pending));
    ports.emit(items::turn, {});
  });
}

TaskPtr collect_reply(const RunCallbacks& callbacks, std::shared_ptr<PendingTurns> turns) {
  return dataflow::make_task([&callbacks, turns = std::move(turns)](Ports& ports) {
    std::optional<schema::Turn> reply = callbacks.receive_reply();
    if (!reply) return;
    turns->at({reply->row, reply->sample}).reply(std::move(reply->tokens));
    turns->erase({reply->row, reply->sample});
    ports.drop(items::turn);
  });
}

TaskPtr collect_rewards(const RunCallbacks& callbacks) {
  return dataflow::make_task([&callbacks](Ports& ports) {
    const std::optional<Rewards> rewards = callbacks.receive_rewards();
    if (!rewards) return;
    auto group = ports.take<schema::Group>(items::group);
    std::size_t index = 0;
    for (const std::span<schema::Sample> episode : schema::list_episodes(group.samples)) {
      const std::optional<double>& reward = rewards->at(index++);
      for (schema::Sample& sample : episode)
        sample.reward = reward && std::isfinite(*reward) ? reward : std::nullopt;
    }
    ports.emit(items::group, std::move(group));
  });
}

// Submits each group to `scorer`, and emits the pending scores as an item named after the call. The
// spare groups of dynamic sampling are not scored.
TaskPtr submit_scores(calls::Scorer scorer, std::string call) {
  return dataflow::make_task([scorer = std::move(scorer), call = std::move(call),
                              seen = int64_t{0}](Ports& ports) mutable {
    auto group = ports.take<schema::Group>(items::group);
    ports.emit(call, group.is_spare() ? std::nullopt : std::optional(scorer.submit(group)));
    seen = (seen + 1) % group.batch_size;
    if (seen == 0) scorer.flush();
    ports.emit(items::group, std::move(group));
  });
}

TaskPtr collect_scores(std::vector<schema::CallSpec> scorers) {
  return dataflow::make_task([scorers = std::move(scorers)](Ports& ports) {
    using Pending = std::optional<calls::PendingScores>;
    auto group = ports.take<schema::Group>(items::group);
    // Scorers on different workers must not wait for each other.
    for (const schema::CallSpec& call : scorers) {
      if (auto& pending = ports.peek<Pending>(call.name)) pending->start();
    }
    for (const schema::CallSpec& call : scorers) {
      auto pending = ports.take<Pending>(call.name);
      if (!pending) continue;
      const CancelCheck check = [&] { ports.check_cancelled(); };
      if (call.role == schema::ModelRole::teacher) {
        group.teacher_states = pending->get_teacher_states(check);
        continue;
      }
      schema::Scores scores = pending->get(check);
      for (std::size_t index = 0; index < scores.size() && call.output != nullptr; ++index)
        group.samples[index].*call.output = std::move(scores[index]);
    }
    ports.emit(items::group, std::move(group));
  });
}

// Has the trainer compute the batch's old log-probabilities. If they can differ from the
// reference's only by rounding, they replace the reference's, so that the KL penalty is exactly 0.
void score_with_trainer(calls::TrainTask& train_task, Groups& batch) {
  train_task.score_batch(batch);
  if (!differs_only_by_rounding(train_task)) return;
  for (schema::Group& group : batch) {
    for (schema::Sample& sample : group.samples) {
      if (!group.is_spare()) sample.reference_log_probs = sample.policy_log_probs();
    }
  }
}

TaskPtr record_step(const schema::GraphSettings& settings, OnStep on_step) {
  return dataflow::make_task(
      [settings, on_step = std::move(on_step), watch = Stopwatch()](Ports& ports) mutable {
        auto record = ports.take<schema::StepRecord>(items::record);
        record.metrics["step_seconds"] = watch.seconds();
        const char* credit = settings.credit_after(record.step);
        on_step(std::move(record));
        if (credit != nullptr) ports.emit(credit, {});
        watch = {};
      });
}

TaskPtr yield_groups(OnGroup on_group) {
  return dataflow::make_task([on_group = std::move(on_group)](Ports& ports) {
    on_group(ports.take<schema::Group>(items::group));
  });
}

// With stale sampling, this task runs after each sampled batch. It either starts the next batch
// (`weights`) or asks for a weight sync first (`sampled`). Its first firing takes the input edge's
// initial item, which stands for a batch before the run's first.
TaskPtr pace(const schema::GraphSettings& settings) {
  return dataflow::make_task([settings, batch = settings.steps.first - 1](Ports& ports) mutable {
    ports.drop(items::sampled);
    ports.emit(settings.syncs_after_batch(batch++) ? items::sampled : items::weights, {});
  });
}

class TaskFactory {
 public:
  TaskFactory(const schema::Graph& graph, const schema::GraphSettings& settings,
              RunResources resources, const RunCallbacks& callbacks)
      : graph_(graph),
        settings_(settings),
        resources_(std::move(resources)),
        callbacks_(callbacks) {}

  TaskPtr make(const GraphNode& node) {
    switch (node.kind) {
      case NodeKind::read_batches:
        return read_batches(callbacks_);
      case NodeKind::split_batch:
        return split_batch();
      case NodeKind::generate:
        if (callbacks_.receive_group)
          return collect_agent_groups(callbacks_, settings_.kind == schema::GraphKind::online);
        return std::make_unique<calls::GenerateTask>(replica(node.calls.front()),
                                                     resources_.sampling, resources_.mask_storage);
      case NodeKind::request_reply:
        return request_reply(callbacks_, turns_);
      case NodeKind::collect_reply:
        return collect_reply(callbacks_, turns_);
      case NodeKind::request_rewards:
        return on_trigger(node, [&callbacks = callbacks_](Groups& groups) {
          for (const schema::Group& group : groups) callbacks.request_rewards(group);
        });
      case NodeKind::collect_rewards:
        return collect_rewards(callbacks_);
      case NodeKind::select_groups:
        return select_groups(settings_.rows, settings_.resample, settings_.steps);
      case NodeKind::score:
        return submit_scores(make_scorer(find_calls(node).front()), node.calls.front());
      case NodeKind::collect_scores:
        return collect_scores(find_calls(node));
      case NodeKind::score_with_trainer:
        return on_trigger(
            node, [task = train_task_](Groups& batch) { score_with_trainer(*task, batch); });
      case NodeKind::assign_advantages:
        return on_trigger(node, [config = resources_.advantage](Groups& groups) {
          for (schema::Group& group : groups) assign_advantages(config, group);
        });
      case NodeKind::whiten_advantages:
        return on_trigger(node, std::bind_front(scale_over_batch, resources_.advantage));
      case NodeKind::train:
        return std::move(resources_.train_task);
      case NodeKind::record_step:
        return record_step(settings_, resources_.on_step);
      case NodeKind::yield_groups:
        return yield_groups(resources_.on_group);
      case NodeKind::move_weights:
        return move_weights(node);
      case NodeKind::barrier:
        return on_trigger(node, [](Groups&) {});
      case NodeKind::await_permit:
        return await_train_permit();
      case NodeKind::pace:
        return pace(settings_);
    }
    throw std::logic_error(concat("there is no task for the kind of `", node.name, "`"));
  }

 private:
  // Makes a task that calls `action` at the times that the node's `schema::Trigger` defines.
  [[nodiscard]] TaskPtr on_trigger(const GraphNode& node, GroupAction action) const {
    switch (node.trigger) {
      case schema::Trigger::each_item:
        return on_each_group(std::move(action));
      case schema::Trigger::before_first_group:
        return before_first_group(std::move(action));
      case schema::Trigger::after_last_group:
        return after_last_group(std::move(action));
      case schema::Trigger::each_credit:
        return on_each_credit(list_items(node, &schema::Edge::to),
                              list_items(node, &schema::Edge::from), std::move(action));
    }
    throw std::logic_error(concat("there is no task for the trigger of `", node.name, "`"));
  }

  [[nodiscard]] calls::Scorer make_scorer(const schema::CallSpec& call) const {
    if (call.role == schema::ModelRole::teacher)
      return calls::Scorer::for_teacher(replica(call.name));
    return {replica(call.name), resources_.sampling.distribution};
  }

  [[nodiscard]] TaskPtr move_weights(const GraphNode& node) const {
    std::vector<std::function<void()>> moves;
    for (const schema::WeightMove& move : node.moves) moves.push_back(bind_move(move));
    return on_trigger(node, [moves = std::move(moves)](Groups&) {
      for (const std::function<void()>& move : moves) move();
    });
  }

  [[nodiscard]] std::function<void()> bind_move(const schema::WeightMove& move) const {
    using Kind = schema::WeightMove::Kind;
    switch (move.kind) {
      case Kind::offload:
        return [model = resources_.models.at(move.call)] { model->offload(); };
      case Kind::restore:
        return [model = resources_.models.at(move.call)] { model->restore(); };
      case Kind::offload_source:
        return [reader = &replica(move.call)] { reader->offload_source(); };
      case Kind::sync:
        return [reader = &replica(move.call)] { reader->sync(); };
      case Kind::release:
        return [reader = &replica(move.call)] { reader->release(); };
    }
    throw std::logic_error("there is no task for a kind of weight move");
  }

  // The distinct item names of the node's inputs (`end` is `Edge::to`) or outputs (`Edge::from`).
  [[nodiscard]] std::vector<std::string> list_items(const GraphNode& node,
                                                    std::string schema::Edge::* end) const {
    std::vector<std::string> names;
    for (const schema::Edge& edge : graph_.edges) {
      if (edge.*end == node.name && std::ranges::count(names, edge.item) == 0)
        names.push_back(edge.item);
    }
    return names;
  }

  [[nodiscard]] std::vector<schema::CallSpec> find_calls(const GraphNode& node) const {
    std::vector<schema::CallSpec> found;
    for (const schema::CallSpec& call : graph_.calls) {
      if (std::ranges::count(node.calls, call.name) > 0) found.push_back(call);
    }
    return found;
  }

  [[nodiscard]] calls::WeightReplica& replica(const std::string& call) const {
    return *resources_.replicas.at(call);
  }

  const schema::Graph& graph_;
  const schema::GraphSettings& settings_;
  RunResources resources_;
  const RunCallbacks& callbacks_;
  // This pointer stays valid after `resources_.train_task` has been moved to the `train` node.
  calls::TrainTask* train_task_ = resources_.train_task.get();
  std::shared_ptr<PendingTurns> turns_ = std::make_shared<PendingTurns>();
};

}  // namespace

control::Tasks make_node_tasks(const schema::Graph& graph, const schema::GraphSettings& settings,
                               RunResources resources, const RunCallbacks& callbacks) {
  TaskFactory factory(graph, settings, std::move(resources), callbacks);
  control::Tasks tasks;
  for (const GraphNode& node : graph.nodes) tasks[node.name] = factory.make(node);
  return tasks;
}

void run_graph(const schema::GraphSettings& settings, const schema::PlanFacts& facts,
               RunResources resources, const RunCallbacks& callbacks,
               const control::WorkerPool& pool) {
  const schema::Graph graph = schema::describe_graph(settings, facts);
  control::run_graph(graph, make_node_tasks(graph, settings, std::move(resources), callbacks), pool,
                     callbacks.hooks);
}

bool differs_only_by_rounding(const calls::TrainTask& train_task) {
  const calls::ModelTrainer& trainer = train_task.first_trainer();
  return trainer.has_reference_weights() && !trainer.is_exact();
}

}  // namespace rollmesh::algorithms
