#include "model/reshard.h"

#include <ranges>

#include "kernels/copy.h"

namespace rollmesh::model {
namespace {

constexpr const char* item = "parcel";

std::unique_ptr<flow::Task> send(const spec::Route& route, const std::vector<Tensor>& from) {
  return flow::make_task(
      [&, parcel = route.parcels.begin(), sent = std::uint32_t{0}](flow::Ports& ports) mutable {
        comm::Message message = {.place = sent};
        for (const spec::Transfer& transfer : *parcel) {
          message.tensors.push_back(view_patch(from, transfer.from));
        }
        sent += parcel->size();
        ports.emit(item, std::move(message));
        if (++parcel == route.parcels.end()) ports.finish();
      });
}

std::unique_ptr<flow::Task> receive(const std::vector<Tensor>& places) {
  return flow::make_task([&, received = std::size_t{0}](flow::Ports& ports) mutable {
    for (const Tensor& tensor : ports.peek<comm::Message>(item).tensors) {
      const Tensor& place = places.at(received++);
      if (!tensor.is_alias_of(place)) kernels::copy_cold(place, tensor);
    }
    ports.drop(item);  // only now, so that its credit stands for its memory
  });
}

comm::Places list_places(const std::vector<spec::Route>& routes, const std::vector<Tensor>& to,
                         int64_t rank) {
  comm::Places places;
  for (const auto& [sender, receiver, parcels] : routes) {
    if (receiver != rank) continue;
    for (const spec::Transfer& transfer : parcels | std::views::join) {
      places[sender].push_back(view_patch(to, transfer.to));
    }
  }
  return places;
}

}  // namespace

void reshard(const std::vector<spec::Route>& routes, const std::vector<Tensor>& from,
             const std::vector<Tensor>& to, comm::Exchange& exchange) {
  comm::Places places = list_places(routes, to, exchange.rank());
  exchange.set_places(places);
  std::vector<std::unique_ptr<flow::Task>> tasks;
  std::vector<flow::Node> nodes;
  std::vector<spec::Edge> edges;
  // A worker copies what it has itself while no other is waiting for it.
  for (const bool is_own : {false, true}) {
    for (const spec::Route& route : routes) {
      if ((route.sender == route.receiver) != is_own) continue;
      const spec::Edge& edge = edges.emplace_back(spec::Edge{
          concat("send ", route.sender, " to ", route.receiver),
          concat("receive ", route.sender, " to ", route.receiver), item, spec::route_credits});
      nodes.push_back({edge.from, tasks.emplace_back(send(route, from)).get(), route.sender});
      nodes.push_back(
          {edge.to, tasks.emplace_back(receive(places[route.sender])).get(), route.receiver});
    }
  }
  flow::execute(nodes, edges, exchange);
}

}  // namespace rollmesh::model
