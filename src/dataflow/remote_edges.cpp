#include "dataflow/remote_edges.h"

namespace rollmesh::dataflow {
namespace {

// A worker may begin a command's next graph while its peers are still in the last one, so each
// graph has a topic of its own.
std::string topic_of(int64_t round) { return concat("flow ", round); }

std::string name_of(const Channel& channel) {
  return channel.edge->from + "\n" + channel.edge->to + "\n" + channel.edge->item;
}

}  // namespace

RemoteEdges::RemoteEdges(GraphState& network, comm::PeerChannel& exchange)
    : network_(network), exchange_(exchange), round_(exchange.begin_round()) {
  for (NodeState& vertex : network.vertices()) {
    vertex.is_here = vertex.node->lane == exchange.rank();
    if (!vertex.is_here) peers_.insert(vertex.node->lane);
  }
  for (Channel& channel : network.channels()) by_name_[name_of(channel)] = &channel;
}

void RemoteEdges::send(int64_t worker, Kind kind, const std::string& name, comm::Message message) {
  message.body = Json::array({kind, name, std::move(message.body)});
  exchange_.send(worker, topic_of(round_), std::move(message));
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

void RemoteEdges::send_end(const NodeState& vertex) {
  std::set<int64_t> neighbours;
  for (const Channel* output : vertex.outputs) neighbours.insert(output->to->node->lane);
  for (const auto& [item, channels] : vertex.inputs) {
    for (const Channel* input : channels) neighbours.insert(input->from->node->lane);
  }
  neighbours.erase(exchange_.rank());
  for (const int64_t worker : neighbours) send(worker, Kind::end, vertex.node->name);
}

void RemoteEdges::send_failure(const std::string& text) {
  // A peer whose nodes have ended may already be waiting in the next graph.
  for (const int64_t round : {round_, round_ + 1}) {
    for (const int64_t worker : peers_)
      exchange_.send(worker, topic_of(round), {Json::array({Kind::failure, text, nullptr})});
  }
}

bool RemoteEdges::receive(Seconds timeout) {
  bool has_any = false;
  while (auto note =
             exchange_.receive(topic_of(round_), std::nullopt, has_any ? Seconds(0) : timeout)) {
    apply(std::move(*note));
    has_any = true;
  }
  return has_any;
}

void RemoteEdges::apply(comm::PeerChannel::PeerMessage note) {
  auto& [body, tensors, place] = note.message;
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
      network_.find(name).ended = true;
      break;
    case Kind::failure:
      throw comm::PeerError(concat("worker ", note.sender, " failed: ", name));
  }
}

}  // namespace rollmesh::dataflow
