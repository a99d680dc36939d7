#include "model/weights/reshard.h"

#include <ranges>

#include "kernels/copy.h"

namespace rollmesh::model {
namespace {

constexpr const char* item = "parcel";

std::unique_ptr<dataflow::Task> send(const schema::ReshardRoute& route,
                                     const std::vector<Tensor>& from) {
  return dataflow::make_task([&, parcel = route.messages.begin(),
                              sent = std::uint32_t{0}](dataflow::Ports& ports) mutable {
    comm::Message message = {.first_target = sent};
    for (const schema::SliceCopy& transfer : *parcel) {
      message.tensors.push_back(view_slice(from, transfer.from));
    }
    sent += parcel->size();
    ports.emit(item, std::move(message));
    if (++parcel == route.messages.end()) ports.finish();
  });
}

std::unique_ptr<dataflow::Task> receive(const std::vector<Tensor>& places) {
  return dataflow::make_task([&, received = std::size_t{0}](dataflow::Ports& ports) mutable {
    for (const Tensor& tensor : ports.peek<comm::Message>(item).tensors) {
      const Tensor& place = places.at(received++);
      if (!tensor.is_alias_of(place)) kernels::copy_non_temporal(place, tensor);
    }
    ports.drop(item);  // only now, so that its credit stands for its memory
  });
}

comm::ReceiveTargets list_places(const std::vector<schema::ReshardRoute>& routes,
                                 const std::vector<Tensor>& to, int64_t rank) {
  comm::ReceiveTargets places;
  for (const auto& [sender, receiver, parcels] : routes) {
    if (receiver != rank) continue;
    for (const schema::SliceCopy& transfer : parcels | std::views::join) {
      places[sender].push_back(view_slice(to, transfer.to));
    }
  }
  return places;
}

}  // namespace

void reshard(const std::vector<schema::ReshardRoute>& routes, const std::vector<Tensor>& from,
             const std::vector<Tensor>& to, comm::PeerChannel& exchange) {
  comm::ReceiveTargets places = list_places(routes, to, exchange.rank());
  exchange.set_receive_targets(places);
  std::vector<std::unique_ptr<dataflow::Task>> tasks;
  std::vector<dataflow::Node> nodes;
  std::vector<schema::Edge> edges;
  // A worker copies what it has itself while no other is waiting for it.
  for (const bool is_own : {false, true}) {
    for (const schema::ReshardRoute& route : routes) {
      if ((route.sender == route.receiver) != is_own) continue;
      const schema::Edge& edge = edges.emplace_back(schema::Edge{
          concat("send ", route.sender, " to ", route.receiver),
          concat("receive ", route.sender, " to ", route.receiver), item, schema::route_credits});
      nodes.push_back({edge.from, tasks.emplace_back(send(route, from)).get(), route.sender});
      nodes.push_back(
          {edge.to, tasks.emplace_back(receive(places[route.sender])).get(), route.receiver});
    }
  }
  dataflow::execute(nodes, edges, exchange);
}

}  // namespace rollmesh::model
