#include "planner/schedule.h"

#include <algorithm>
#include <deque>

#include "base/error.h"

namespace rollmesh::planner {
namespace {

using schema::GraphNode;
using schema::NodeKind;
using schema::Trigger;

constexpr int parts = DecodeTime::parts;
// The simulation caps `max_staleness` at this value, since a larger one only makes weight syncs
// rarer.
constexpr int64_t max_simulated_staleness = 4;

// A symbolic item, which stands for all that an edge carries in one step: a batch's groups, or a
// credit.
struct Item {
  int step = 0;
  std::array<int, parts> ready = {};  // for each quarter of the batch, the task that delivers it

  // An item that one task delivers whole.
  static Item after(int step, int task) {
    Item item = {step};
    item.ready.fill(task);
    return item;
  }
};

schema::GraphSettings choose_simulated_settings(schema::GraphSettings settings) {
  settings.max_staleness = std::min(settings.max_staleness, max_simulated_staleness);
  // On-policy steps are all alike, so one is enough. Stale sampling needs two weight syncs.
  settings.steps = {1, (2 * settings.max_staleness) + 1};
  return settings;
}

schema::PlanFacts name_facts(const Problem& problem, const std::vector<CallTraits>& traits) {
  schema::PlanFacts facts;
  for (std::size_t call = 0; call < traits.size(); ++call)
    facts[problem.calls[call].name] = traits[call].facts;
  return facts;
}

void check_calls(const Problem& problem, const schema::Graph& graph) {
  const auto describe = [](const std::string& name, CallKind kind, const std::string& source) {
    constexpr std::array verbs = {"generates", "scores", "trains"};
    return concat("`", name, "` ", verbs.at(static_cast<int>(kind)),
                  source.empty() ? "" : " with the weights of `" + source + "`");
  };
  std::vector<std::string> given;
  std::vector<std::string> described;
  for (const ModelCall& call : problem.calls)
    given.push_back(describe(call.name, call.kind, call.weight_source));
  for (const schema::CallSpec& call : graph.calls)
    described.push_back(describe(call.name, call.kind, call.weight_source));
  if (std::ranges::is_permutation(given, described)) return;
  throw std::invalid_argument(concat("the planner was given the calls [", join(given),
                                     "], but the algorithm's graph has [", join(described), "]"));
}

// Fires the graph's nodes on symbolic items, and records the commands that they would send.
class Unroller {
 public:
  Unroller(const Problem& problem, const std::vector<CallTraits>& traits)
      : problem_(problem),
        traits_(traits),
        settings_(choose_simulated_settings(problem.workload.algorithm)),
        graph_(problem.describe_graph(settings_, name_facts(problem, traits))) {
    check_calls(problem, graph_);
    const int start = add({}, {});
    for (const schema::Edge& edge : graph_.edges) {
      std::deque<Item>& queue = inputs_[edge.to][edge.item];
      queue.insert(queue.end(), edge.initial_items, Item::after(1, start));
    }
  }

  Schedule unroll() && {
    // Later nodes fire first, so that an older step's commands win a tie for the workers.
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend();) {
      if (is_ready(*node)) {
        fire(*node, take_inputs(*node));
        node = graph_.nodes.rbegin();
      } else {
        ++node;
      }
    }
    if (std::ssize(step_ends_) != settings_.steps.size)
      throw std::logic_error("the simulated graph stalled before its last step");
    schedule_.timed_to = step_ends_.back();
    // With stale sampling, the first steps sample more than they train and the last ones less.
    // Between two weight syncs, every call does the work of exactly `max_staleness` steps.
    if (settings_.max_staleness > 0) {
      schedule_.timed_from = sampler_syncs_.at(0);
      schedule_.timed_to = sampler_syncs_.at(1);
      schedule_.timed_steps = settings_.max_staleness;
    }
    return std::move(schedule_);
  }

 private:
  [[nodiscard]] bool is_ready(const GraphNode& node) {
    if (node.kind == NodeKind::read_batches) return batches_read_ < settings_.steps.size;
    return std::ranges::none_of(inputs_[node.name],
                                [](const auto& input) { return input.second.empty(); });
  }

  // Takes an item from each input. The result says when the node may act on each quarter.
  Item take_inputs(const GraphNode& node) {
    std::optional<Item> all;
    for (auto& [name, queue] : inputs_[node.name]) {
      all = all ? merge(*all, queue.front()) : queue.front();
      queue.pop_front();
    }
    const Item item = all.value_or(Item());
    return node.trigger == Trigger::after_last_group ? Item::after(item.step, await_all(item))
                                                     : item;
  }

  void fire(const GraphNode& node, const Item& item) {
    switch (node.kind) {
      case NodeKind::read_batches:
        emit_everywhere(node, Item::after(++batches_read_, item.ready.front()));
        return;
      case NodeKind::generate:
        generate(node, item);
        return;
      case NodeKind::request_rewards:
        pending_rewards_.push_back(score(node, item));
        emit_everywhere(node, item);
        return;
      case NodeKind::collect_rewards:
        emit_everywhere(node, merge(item, pending_rewards_.front()));
        pending_rewards_.pop_front();
        return;
      case NodeKind::score:
        emit(node, node.calls.front(), score(node, item));
        emit(node, schema::items::group, item);
        return;
      case NodeKind::score_with_trainer:
        emit_everywhere(node, score_with_trainer(node, item));
        return;
      case NodeKind::train:
        emit_everywhere(node, train(node, item));
        return;
      case NodeKind::move_weights:
        emit_everywhere(node, move_weights(node, item));
        return;
      case NodeKind::pace:
        emit(node,
             settings_.syncs_after_batch(batches_paced_++) ? schema::items::sampled
                                                           : schema::items::weights,
             item);
        return;
      case NodeKind::record_step:
        step_ends_.push_back(await_all(item));
        if (const char* credit = settings_.credit_after(item.step)) emit(node, credit, item);
        return;
      case NodeKind::yield_groups:
        step_ends_.push_back(await_all(item));
        return;
      case NodeKind::select_groups:  // The forecast assumes that a step's first batch is enough.
        emit(node, schema::items::group, item);
        return;
      // These nodes use no worker, so only their inputs and their triggers cost time.
      case NodeKind::split_batch:
      case NodeKind::request_reply:
      case NodeKind::collect_reply:
      case NodeKind::collect_scores:
      case NodeKind::assign_advantages:
      case NodeKind::whiten_advantages:
      case NodeKind::barrier:
      case NodeKind::await_permit:
        emit_everywhere(node, item);
        return;
    }
    throw std::logic_error(concat("the simulator does not know the kind of `", node.name, "`"));
  }

  void generate(const GraphNode& node, const Item& batch) {
    const int call = find_call(node.calls.front());
    const int task = add({call, Activity::work, batch.step,
                          [](const CallDurations& own, int) { return own.generation.seconds; }},
                         {await_all(batch)});
    Item groups = {batch.step};
    for (int part = 0; part < parts; ++part) {
      groups.ready.at(part) = add(
          {.call = call,
           .seconds = [](const CallDurations& own, int at) { return own.generation.ready.at(at); },
           .part = part,
           .is_milestone = true},
          {task});
    }
    emit(node, schema::items::group, groups);
    emit(node, schema::items::sampled, Item::after(batch.step, task));
  }

  // Returns when each quarter has been scored by all of the node's calls.
  Item score(const GraphNode& node, const Item& groups) {
    Item all = groups;
    for (const std::string& name : node.calls) {
      Item scored = groups;
      for (int& task : scored.ready) {
        task = add({find_call(name), Activity::work, groups.step,
                    [](const CallDurations& own, int) { return own.compute_seconds() / parts; }},
                   {task});
      }
      all = merge(all, scored);
    }
    return all;
  }

  Item score_with_trainer(const GraphNode& node, const Item& groups) {
    return Item::after(groups.step,
                       add({find_call(node.calls.front()), Activity::work, groups.step,
                            [](const CallDurations& own, int) { return own.old_log_probs; }},
                           {await_all(groups)}));
  }

  Item train(const GraphNode& node, const Item& groups) {
    const int whole_batch = await_all(groups);
    int record = whole_batch;
    for (const std::string& name : node.calls) {
      const int call = find_call(name);
      int last = groups.ready.front();
      for (int part = 0; part < parts; ++part) {
        last = add({call, Activity::work, groups.step,
                    [](const CallDurations& own, int) { return (own.passes + own.fetch) / parts; }},
                   {last, part < traits_[call].early_parts ? groups.ready.at(part) : whole_batch});
      }
      const int update = add({call, Activity::update, groups.step,
                              [](const CallDurations& own, int) { return own.finish; }},
                             {last});
      record = await_both(record, update);
    }
    return Item::after(groups.step, record);
  }

  // For every kind of trigger, the weight moves begin when the first quarter of the node's input is
  // ready.
  Item move_weights(const GraphNode& node, const Item& item) {
    int last = item.ready.front();
    for (const schema::WeightMove& move : node.moves) last = add_move(move, item.step, last);
    return merge(item, Item::after(item.step, last));
  }

  int add_move(const schema::WeightMove& move, int step, int after) {
    using Kind = schema::WeightMove::Kind;
    const int call = find_call(move.call);
    const ModelCall& own = problem_.calls[call];
    const auto transfer = [&](int model, Activity activity) {
      return add({.call = model,
                  .activity = activity,
                  .step = step,
                  .seconds = [](const CallDurations& its, int) { return its.offload; },
                  .is_async = true},
                 {after});
    };
    switch (move.kind) {
      case Kind::offload:  // A frozen model is copied to the host only once in a run.
        return own.kind == CallKind::train ? transfer(call, Activity::offload) : after;
      case Kind::offload_source:
        return transfer(find_call(own.weight_source), Activity::offload);
      case Kind::restore:
        return transfer(call, Activity::restore);
      case Kind::sync: {
        const int task = add({call, Activity::reshard, step,
                              [](const CallDurations& its, int) { return its.reshard; }},
                             {after});
        if (own.kind == CallKind::generate) sampler_syncs_.push_back(task);
        return task;
      }
      case Kind::release:
        return after;
    }
    throw std::logic_error("the simulator does not know a kind of weight move");
  }

  void emit(const GraphNode& node, std::string_view name, const Item& item) {
    for (const schema::Edge& edge : graph_.edges) {
      if (edge.from == node.name && edge.item == name) inputs_[edge.to][edge.item].push_back(item);
    }
  }

  void emit_everywhere(const GraphNode& node, const Item& item) {
    for (const schema::Edge& edge : graph_.edges) {
      if (edge.from == node.name) inputs_[edge.to][edge.item].push_back(item);
    }
  }

  int add(ScheduledTask task, std::initializer_list<int> predecessors) {
    const int index = static_cast<int>(schedule_.tasks.size());
    task.predecessors = static_cast<int>(predecessors.size());
    schedule_.tasks.push_back(std::move(task));
    for (const int earlier : predecessors) schedule_.tasks[earlier].successors.push_back(index);
    return index;
  }

  // Returns a task that ends when both have ended.
  int await_both(int one, int other) {
    if (one == other) return one;
    const auto [entry, is_new] = joins_.try_emplace(std::minmax(one, other));
    if (is_new) entry->second = add({}, {one, other});
    return entry->second;
  }

  int await_all(const Item& item) {
    int all = item.ready.front();
    for (const int task : item.ready) all = await_both(all, task);
    return all;
  }

  Item merge(const Item& first, const Item& second) {
    Item both = {std::max(first.step, second.step)};
    for (int part = 0; part < parts; ++part)
      both.ready.at(part) = await_both(first.ready.at(part), second.ready.at(part));
    return both;
  }

  [[nodiscard]] int find_call(const std::string& name) const {
    const auto found = std::ranges::find(problem_.calls, name, &ModelCall::name);
    if (found == problem_.calls.end())
      throw std::logic_error(concat("a node names `", name, "`, which is no model call"));
    return static_cast<int>(found - problem_.calls.begin());
  }

  const Problem& problem_;
  const std::vector<CallTraits>& traits_;
  schema::GraphSettings settings_;
  schema::Graph graph_;
  Schedule schedule_;
  // The items that wait at each node, by the node's name and then the item's.
  std::map<std::string, std::map<std::string, std::deque<Item>>> inputs_;
  std::map<std::pair<int, int>, int> joins_;  // the results of `await_both`
  // Rewards return through the run's callbacks and not along an edge.
  std::deque<Item> pending_rewards_;
  int batches_read_ = 0;
  int batches_paced_ = 0;
  std::vector<int> step_ends_;
  std::vector<int> sampler_syncs_;
};

}  // namespace

CallTraits find_traits(const PlacedCall& placed, const Workload& workload) {
  // Only a step's first update can begin on part of the batch. Pipelines, sharded gradients and ep
  // wait for the whole batch, because their workers must run in lockstep.
  const bool starts_early = placed.call->kind == CallKind::train && placed.shape.pp == 1 &&
                            placed.shape.ep == 1 && !placed.options.shard_gradients;
  return {{.offloads = placed.options.offload,
           .reads_copy = placed.weight_source >= 0 && !placed.shares_weights,
           .is_exact = placed.device().is_exact},
          starts_early ? static_cast<int>(parts / (workload.updates * workload.iterations)) : 0};
}

Schedule unroll_graph(const Problem& problem, const std::vector<CallTraits>& traits) {
  return Unroller(problem, traits).unroll();
}

}  // namespace rollmesh::planner
