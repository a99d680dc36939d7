#include "dataflow/remote_edges.h"

namespace rollmesh::dataflow {
namespace {

// Each graph of a command has its own topic, because a worker may start the next graph while its
// peers are still running the previous one.
std::string topic_of(int64_t round) { return concat("flow ", round); }

std::string name_of(const Channel& channel) {
  return channel.edge->from + "\n" + channel.edge->to + "\n" + channel.edge->item;
}

}  // namespace

RemoteEdges::RemoteEdges(GraphState& graph, comm::PeerChannel& peer_channel)
    : graph_(graph), peer_channel_(peer_channel), round_(peer_channel.begin_round()) {
  for (NodeState& state : graph.nodes()) {
    state.is_local = state.node->lane == peer_channel.rank();
    if (!state.is_local) peers_.insert(state.node->lane);
  }
  for (Channel& channel : graph.channels()) by_name_[name_of(channel)] = &channel;
}

void RemoteEdges::send(int64_t worker, Kind kind, const std::string& name, comm::Message message) {
  message.body = Json::array({kind, name, std::move(message.body)});
  peer_channel_.send(worker, topic_of(round_), std::move(message));
}

void RemoteEdges::send_item(const Channel& channel, std::any item) {
  if (item.has_value()) {
    send(channel.to->node->lane, Kind::item, name_of(channel),
         std::any_cast<comm::Message>(std::move(item)));
  } else {
    send(channel.to->node->lane, Kind::empty_item, name_of(channel));
  }
}

void RemoteEdges::send_credit(const Channel& channel) {
  send(channel.from->node->lane, Kind::credit, name_of(channel));
}

void RemoteEdges::send_end(const NodeState& state) {
  std::set<int64_t> neighbours;
  for (const Channel* output : state.outputs) neighbours.insert(output->to->node->lane);
  for (const auto& [item, channels] : state.inputs) {
    for (const Channel* input : channels) neighbours.insert(input->from->node->lane);
  }
  neighbours.erase(peer_channel_.rank());
  for (const int64_t worker : neighbours) send(worker, Kind::end, state.node->name);
}

void RemoteEdges::send_failure(const std::string& text) {
  // The failure also goes to the next graph's topic, because a peer whose nodes have ended may
  // already be waiting there.
  for (const int64_t round : {round_, round_ + 1}) {
    for (const int64_t worker : peers_)
      peer_channel_.send(worker, topic_of(round), {Json::array({Kind::failure, text, nullptr})});
  }
}

bool RemoteEdges::receive(Seconds timeout) {
  bool has_any = false;
  while (auto received = peer_channel_.receive(topic_of(round_), std::nullopt,
                                               has_any ? Seconds(0) : timeout)) {
    apply(std::move(*received));
    has_any = true;
  }
  return has_any;
}

void RemoteEdges::apply(comm::PeerChannel::PeerMessage received) {
  auto& [body, tensors, first_target] = received.message;
  const std::string name = body.at(1);
  switch (body.at(0).get<Kind>()) {
    case Kind::item:
      by_name_.at(name)->items.emplace_back(
          comm::Message{std::move(body.at(2)), std::move(tensors)});
      break;
    case Kind::empty_item:
      by_name_.at(name)->items.emplace_back();
      break;
    case Kind::credit:
      by_name_.at(name)->items.pop_front();
      break;
    case Kind::end:
      graph_.find(name).ended = true;
      break;
    case Kind::failure:
      throw comm::PeerError(concat("worker ", received.sender, " failed: ", name));
  }
}

}  // namespace rollmesh::dataflow
