#include "schema/algorithm_graph.h"

#include <algorithm>

namespace rollmesh::schema {
namespace {

using Move = WeightMove::Kind;
using enum NodeKind;
using enum Trigger;

// Builds a graph around its main line: the nodes that every group passes through, in order.
class GraphBuilder {
 public:
  GraphBuilder(const GraphSettings& settings, const PlanFacts& facts)
      : settings_(settings), facts_(facts) {
    graph_.nodes.push_back({"rows", read_batches});
  }

  Graph build() && {
    switch (settings_.kind) {
      case GraphKind::online:
        build_online();
        break;
      case GraphKind::offline:
        build_offline();
        break;
      case GraphKind::evaluation:
        build_evaluation();
        break;
      case GraphKind::sampling:
        build_sampling();
        break;
      case GraphKind::scoring:
        build_scoring();
        break;
    }
    for (const std::string& name : settings_.reward_models)
      graph_.calls.push_back({name, CallKind::score, ModelRole::reward});
    return std::move(graph_);
  }

 private:
  void build_online() {
    add_online_calls();
    groups_in_flight_ = settings_.rows * (1 + settings_.max_staleness + settings_.resample);
    append_rollout();
    append_scoring();
    append_advantages();
    append_training();
    if (settings_.max_staleness > 0) {
      close_stale_loop();
    } else {
      close_on_policy_loop();
    }
  }

  void build_offline() {
    graph_.calls = {{call_names::train, CallKind::train}};
    if (settings_.has_eval_set) {
      graph_.calls.push_back(
          {call_names::score, CallKind::score, ModelRole::policy, call_names::train});
    }
    add_early_reference_call();
    groups_in_flight_ = 64;
    append({"deal", split_batch});
    append_training();
    // The edge has room for one permit and starts with one, so each step waits for the previous
    // one.
    connect({"record", "deal", items::train_permit, 1, 1});
  }

  void build_evaluation() {
    graph_.calls = {{call_names::generate, CallKind::generate}};
    add_teacher_call();  // it runs after the graph, on the groups that the graph has yielded
    groups_in_flight_ = 1024;
    append_generate();
    append({"reward", request_rewards, each_item, settings_.reward_models});
    append({"collect", collect_rewards});
    append({"record", yield_groups});
  }

  void build_sampling() {
    graph_.calls = {{call_names::generate, CallKind::generate}};
    groups_in_flight_ = settings_.rows;
    append_generate();
    append({"gather", yield_groups});
  }

  // Only the planner reads this graph. `algorithms::primitives::score` runs its scoring call
  // directly, without a graph.
  void build_scoring() {
    graph_.calls = {{call_names::score, CallKind::score}};
    add_early_reference_call();
    groups_in_flight_ = settings_.rows;
    append({"deal", split_batch});
    append_score(call_names::score);
    append({"scored", collect_scores, each_item, {call_names::score}});
    append({"gather", yield_groups});
  }

  // Lists the model calls of an online run. The nodes that score, train and move weights are
  // derived from this list.
  void add_online_calls() {
    std::vector<CallSpec>& calls = graph_.calls;
    calls = {{call_names::train, CallKind::train},
             {call_names::generate, CallKind::generate, ModelRole::policy, call_names::train}};
    if (settings_.has_reference) {
      calls.push_back({call_names::reference, CallKind::score, ModelRole::reference,
                       settings_.has_lora ? call_names::train : "", &Sample::reference_log_probs});
    }
    add_teacher_call();
    if (settings_.has_critic) {
      calls.push_back({call_names::train_critic, CallKind::train, ModelRole::critic});
      calls.push_back({call_names::values, CallKind::score, ModelRole::critic,
                       call_names::train_critic, &Sample::values});
    }
  }

  // DPO scores every pair with the reference model once, before the graph runs.
  void add_early_reference_call() {
    if (settings_.has_reference)
      graph_.calls.push_back({call_names::reference, CallKind::score, ModelRole::reference});
  }

  void add_teacher_call() {
    if (settings_.has_teacher)
      graph_.calls.push_back({call_names::teacher, CallKind::score, ModelRole::teacher});
  }

  void append_generate() {
    append({"generate", generate, each_item, {call_names::generate}});
    if (!settings_.has_turns) return;
    add({"act", request_reply});
    add({"answer", collect_reply});
    const int64_t samples_in_flight = groups_in_flight_ * settings_.samples;
    connect({"generate", "act", items::turn, samples_in_flight});
    // This edge holds an empty item for each sample that waits for a reply.
    connect({"act", "answer", items::turn, samples_in_flight});
  }

  void append_rollout() {
    append_generate();
    if (!settings_.streams) append({"hold", barrier, after_last_group});
    append({"reward", request_rewards, each_item, settings_.reward_models});
    if (settings_.resample > 0) {
      append({"collect", collect_rewards});
      append({"select", select_groups, after_last_group});
      connect({"select", "generate", items::weights, 1});
    }
    if (settings_.max_staleness > 0) append({"await permit", await_permit});
    const CallFacts sampler = facts_of(call_names::generate);
    if (sampler.reads_copy && sampler.offloads)
      append_moves("release", before_first_group, {{Move::release, call_names::generate}});
  }

  // Appends the scoring nodes. A group is submitted to every scorer before any score is waited for.
  // Without dynamic sampling, its rewards are computed meanwhile too.
  void append_scoring() {
    const std::vector<std::string> scorers = list_calls(CallKind::score);
    std::vector<WeightMove> loading;
    std::vector<WeightMove> unloading;
    for (const CallSpec& call : graph_.calls) {
      if (call.kind != CallKind::score) continue;
      // The policy has its own `restore` node. A LoRA base is never offloaded.
      if (call.weight_source != call_names::train)
        loading.push_back(
            {Move::restore, call.weight_source.empty() ? call.name : call.weight_source});
      loading.push_back({Move::sync, call.name});
      if (call.weight_source.empty()) unloading.push_back({Move::offload, call.name});
      unloading.push_back({Move::release, call.name});
    }
    if (!scorers.empty()) append_moves("prepare", before_first_group, std::move(loading));
    for (const std::string& call : scorers) append_score(call);
    if (settings_.resample == 0) append({"collect", collect_rewards});
    if (!scorers.empty()) append({"scored", collect_scores, each_item, scorers});
    if (any_offloads(scorers)) append_moves("dismiss", after_last_group, std::move(unloading));
  }

  void append_score(const std::string& call) {
    append({call, score, each_item, {call}});
    connect({call, "scored", call, groups_in_flight_});
  }

  void append_advantages() {
    const CallFacts policy = facts_of(call_names::train);
    const auto append_restore = [&] {
      if (policy.offloads)
        append_moves("restore", before_first_group, {{Move::restore, call_names::train}});
    };
    // On kernels that are not batch-invariant, a KL penalty from the sampler's log-probabilities
    // would count rounding as divergence, and scaling the advantages could magnify it. The
    // trainer's log-probabilities are therefore used instead.
    const bool needs_old_log_probs = settings_.kl_in_reward && !policy.is_exact;
    if (needs_old_log_probs) {
      append_restore();
      append({"old log-probs", score_with_trainer, after_last_group, {call_names::train}});
    }
    append({"advantage", assign_advantages});
    if (settings_.whitens) append({"whiten", whiten_advantages, after_last_group});
    if (!needs_old_log_probs) append_restore();
  }

  void append_training() {
    append({"train", train, each_item, list_calls(CallKind::train)});
    add({"record", record_step});
    // A step that has changed the weights is recorded even if the run is failing.
    connect({.from = "train", .to = "record", .item = items::record, .outlives_failure = true});
  }

  // A single `weights` credit goes from `record` back to `generate`. Generation therefore waits for
  // the previous update, and every step is on-policy.
  void close_on_policy_loop() {
    std::string from = "record";
    const auto pass_credit_to = [&](const std::string& to) {
      connect({from, to, items::weights, 1, from == "record" ? 1 : 0});
      from = to;
    };
    const std::vector<std::string> trainers = list_calls(CallKind::train);
    if (any_offloads(trainers)) {
      std::vector<WeightMove> moves = {{Move::offload_source, call_names::generate}};
      for (const std::string& call : trainers) {
        if (call != call_names::train) moves.push_back({Move::offload, call});
      }
      add({"offload", move_weights, each_credit, {}, std::move(moves)});
      pass_credit_to("offload");
    }
    if (facts_of(call_names::generate).reads_copy) {
      add_sampler_sync();
      pass_credit_to("reshard");
    }
    pass_credit_to("generate");
  }

  // With a staleness of k, the sampler's copy is synced after steps k, 2k and so on, once one more
  // batch has been sampled. In between, sampling and training do not wait for each other. The
  // weights that sample a batch depend neither on timing nor on the step at which a run resumes.
  void close_stale_loop() {
    const int64_t steps_done = settings_.steps.first - 1;
    // A resumed run may have to sync between its first batch and its first update.
    const bool syncs_first = steps_done > 0 && steps_done % settings_.max_staleness == 0;
    add({"pace", pace});
    add_sampler_sync();
    // Where an edge has two numbers, they are its `credits` and its `initial_items`.
    connect({"generate", "pace", items::sampled, 1, 1});
    connect({"pace", "generate", items::weights});
    connect({"pace", "reshard", items::sampled});
    connect({"record", "reshard", items::weights, 1, syncs_first ? 1 : 0});
    connect({"record", "await permit", items::train_permit, 2, syncs_first ? 0 : 1});
    connect({"reshard", "generate", items::weights});
    connect({"reshard", "await permit", items::train_permit});
  }

  void add_sampler_sync() {
    add({"reshard", move_weights, each_credit, {}, {{Move::sync, call_names::generate}}});
  }

  // Adds a node beside the main line.
  void add(GraphNode node) { graph_.nodes.push_back(std::move(node)); }
  void connect(Edge edge) { graph_.edges.push_back(std::move(edge)); }

  // Adds a node at the end of the main line.
  void append(GraphNode node) {
    connect(last_ == "rows" ? Edge{last_, node.name, items::batch}
                            : Edge{last_, node.name, items::group, groups_in_flight_});
    last_ = node.name;
    add(std::move(node));
  }

  void append_moves(const char* name, Trigger trigger, std::vector<WeightMove> moves) {
    append({name, move_weights, trigger, {}, std::move(moves)});
  }

  [[nodiscard]] std::vector<std::string> list_calls(CallKind kind) const {
    std::vector<std::string> names;
    for (const CallSpec& call : graph_.calls) {
      if (call.kind == kind) names.push_back(call.name);
    }
    return names;
  }

  [[nodiscard]] CallFacts facts_of(const std::string& call) const {
    const auto found = facts_.find(call);
    return found == facts_.end() ? CallFacts() : found->second;
  }

  [[nodiscard]] bool any_offloads(const std::vector<std::string>& calls) const {
    return std::ranges::any_of(calls,
                               [&](const std::string& call) { return facts_of(call).offloads; });
  }

  const GraphSettings& settings_;
  const PlanFacts& facts_;
  Graph graph_;
  std::string last_ = "rows";  // the end of the main line
  // The capacity of each edge of the main line, in groups. It is generous, so that a slow node does
  // not usually stall an earlier one.
  int64_t groups_in_flight_ = 0;
};

}  // namespace

const char* GraphSettings::credit_after(int64_t step) const {
  if (steps.size > 0 && step + 1 == steps.end()) return nullptr;
  const bool keeps_stale_copy = max_staleness > 0 && step % max_staleness != 0;
  return kind == GraphKind::offline || keeps_stale_copy ? items::train_permit : items::weights;
}

bool GraphSettings::syncs_after_batch(int64_t batch) const {
  return batch > std::max<int64_t>(steps.first - 1, 1) && (batch - 1) % max_staleness == 0;
}

Graph describe_graph(const GraphSettings& settings, const PlanFacts& facts) {
  return GraphBuilder(settings, facts).build();
}

}  // namespace rollmesh::schema
