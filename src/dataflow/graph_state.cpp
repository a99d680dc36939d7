#include "dataflow/graph_state.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace rollmesh::dataflow {
namespace {

// Returns whether each of the node's inputs has at least one edge that satisfies `predicate`.
template <class Predicate>
bool every_input_has(const NodeState& state, const Predicate& predicate) {
  return std::ranges::all_of(state.inputs, [&](const auto& input) {
    return std::ranges::any_of(input.second, predicate);
  });
}

std::string describe_wait(const schema::Edge& edge) {
  return concat("`", edge.to, "` waits for `", edge.item, "` from `", edge.from, "`");
}

}  // namespace

bool Channel::has_item() const {
  return std::ssize(items) >= (edge->waits_until_full && !from->ended ? edge->credits : 1);
}

bool Channel::has_room() const { return to->ended || std::ssize(items) < edge->credits; }

bool NodeState::is_ready() const {
  return is_local && !ended && every_input_has(*this, &Channel::has_item) &&
         std::ranges::all_of(outputs, &Channel::has_room);
}

bool NodeState::is_exhausted() const {
  const auto may_deliver = [](const Channel* input) {
    return !input->from->ended || input->has_item();
  };
  const auto has_no_consumer = [](const Channel* output) { return output->to->ended; };
  return !every_input_has(*this, may_deliver) ||
         (inputs.empty() && !outputs.empty() && std::ranges::all_of(outputs, has_no_consumer));
}

GraphState::GraphState(const std::vector<Node>& nodes, const std::vector<schema::Edge>& edges) {
  for (const Node& node : nodes) by_name_[node.name] = &nodes_.emplace_back(NodeState{&node});
  for (const schema::Edge& edge : edges) {
    Channel& channel = channels_.emplace_back(
        Channel{&edge, &find(edge.from), &find(edge.to), std::deque<std::any>(edge.initial_items)});
    channel.from->outputs.push_back(&channel);
    channel.to->inputs[edge.item].push_back(&channel);
  }
  check_cycles();
}

NodeState& GraphState::find(const std::string& name) {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) {
    throw std::logic_error(concat("an edge names `", name, "`, which is no node"));
  }
  return *found->second;
}

// Throws if some node could never fire, which happens when a cycle has no initial items.
void GraphState::check_cycles() const {
  std::set<const NodeState*> reached;
  const auto can_deliver = [&](const Channel* input) {
    return input->edge->initial_items > 0 || reached.contains(input->from);
  };
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    for (const NodeState& state : nodes_) {
      if (every_input_has(state, can_deliver)) has_grown |= reached.insert(&state).second;
    }
  }
  std::vector<std::string> waits;
  for (const Channel& channel : channels_) {
    if (!can_deliver(&channel)) waits.push_back(describe_wait(*channel.edge));
  }
  if (!waits.empty()) throw std::logic_error("the graph could never begin: " + join(waits));
}

std::string GraphState::describe_waits() const {
  std::vector<std::string> waits;
  for (const Channel& channel : channels_) {
    const schema::Edge& edge = *channel.edge;
    if (channel.to->is_local && !channel.to->ended && !channel.has_item()) {
      waits.push_back(describe_wait(edge));
    } else if (channel.from->is_local && !channel.from->ended && !channel.has_room()) {
      waits.push_back(concat("`", edge.from, "` waits for room at `", edge.to, "`"));
    }
  }
  return join(waits);
}

}  // namespace rollmesh::dataflow
