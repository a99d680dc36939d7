#include "model/reshard.h"

namespace rollmesh::model {
namespace {

constexpr const char* item = "parcel";

std::unique_ptr<flow::Task> send(const spec::Route& route, const std::vector<Tensor>& from) {
  return flow::make_task([&, parcel = route.parcels.begin()](flow::Ports& ports) mutable {
    comm::Message message;
    for (const spec::Transfer& transfer : *parcel)
      message.tensors.push_back(view_patch(from, transfer.from));
    ports.emit(item, std::move(message));
    if (++parcel == route.parcels.end()) ports.finish();
  });
}

std::unique_ptr<flow::Task> receive(const spec::Route& route, const std::vector<Tensor>& to) {
  return flow::make_task([&, parcel = route.parcels.begin()](flow::Ports& ports) mutable {
    const std::vector<Tensor>& tensors = ports.peek<comm::Message>(item).tensors;
    for (std::size_t index = 0; index < parcel->size(); ++index) {
      view_patch(to, (*parcel)[index].to).copy_(tensors.at(index));
    }
    ++parcel;
    ports.drop(item);  // only now, so that its credit stands for its memory
  });
}

}  // namespace

void reshard(const std::vector<spec::Route>& routes, const std::vector<Tensor>& from,
             const std::vector<Tensor>& to, comm::Exchange& exchange) {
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
      nodes.push_back({edge.to, tasks.emplace_back(receive(route, to)).get(), route.receiver});
    }
  }
  flow::execute(nodes, edges, exchange);
}

}  // namespace rollmesh::model
