#include "control/worker_group.h"

#include <algorithm>
#include <numeric>

#include "schema/parallel/token_balancer.h"

namespace rollmesh::control {
namespace {

using schema::Axis;

std::vector<int64_t> count_to(int64_t end) {
  std::vector<int64_t> numbers(end);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

WorkerGroup::WorkerGroup(WorkerPool& pool, schema::Placement placement)
    : pool_(&pool), placement_(std::move(placement)) {
  const auto& [mesh, layout, tps] = placement_;
  const std::set<int64_t> ranks(mesh.begin(), mesh.end());
  if (ranks.empty() || std::ssize(ranks) != layout.dp * layout.pp * layout.tp ||
      ranks.size() != mesh.size() || *ranks.begin() < 0 ||
      !std::ranges::all_of(ranks, [&](int64_t rank) { return pool.has_joined(rank); })) {
    throw std::invalid_argument("a mesh must hold dp * pp * tp different workers of its pool");
  }
}

WorkerGroup::WorkerGroup(WorkerPool& pool)
    : WorkerGroup(pool, {.mesh = count_to(pool.size()), .options = {.dp = pool.size()}}) {}

Future WorkerGroup::run_on_all(const std::string& call, const Message& arguments) const {
  std::vector<WorkerCommand> orders;
  for (const int64_t worker : placement_.mesh) {
    orders.push_back({.worker = worker, .arguments = arguments, .slots = {std::ssize(orders)}});
  }
  return pool_->submit(call, std::move(orders));
}

Future WorkerGroup::run_on_each(const std::string& call,
                                std::map<int64_t, Message> arguments) const {
  std::vector<WorkerCommand> orders;
  for (auto& [slot, own] : arguments) {
    orders.push_back(
        {.worker = placement_.mesh.at(slot), .arguments = std::move(own), .slots = {slot}});
  }
  return pool_->submit(call, std::move(orders));
}

Future WorkerGroup::run_on_replica(int64_t replica, const std::string& call,
                                   const Message& arguments,
                                   std::vector<schema::ResultRef> inputs) const {
  std::vector<WorkerCommand> orders;
  add_orders(orders, replica, {.arguments = arguments, .slots = {0}});
  return pool_->submit(call, std::move(orders), std::move(inputs));
}

Future WorkerGroup::run_split(const std::string& call, const Message& arguments,
                              std::vector<Item> items) const {
  // The largest are placed first, which leaves the small ones to even things out.
  std::vector<int64_t> by_size = count_to(std::ssize(items));
  std::ranges::sort(by_size, {}, [&](int64_t at) { return std::pair(-items[at].tokens, at); });
  schema::TokenBalancer balancer(replicas());
  std::map<int64_t, std::vector<int64_t>> shares;
  for (const int64_t index : by_size) shares[balancer.assign(items[index].tokens)].push_back(index);

  std::vector<WorkerCommand> orders;
  for (auto& [replica, indices] : shares) {
    std::ranges::sort(indices);
    Json values = Json::array();
    for (const int64_t index : indices) values.push_back(std::move(items[index].value));
    add_orders(orders, replica,
               {.arguments = arguments, .items = std::move(values), .slots = indices});
  }
  return pool_->submit(call, std::move(orders));
}

void WorkerGroup::add_orders(std::vector<WorkerCommand>& orders, int64_t replica,
                             WorkerCommand order) const {
  const int64_t first = placement_.group(placement_.mesh.front(), Axis::dp).at(replica);
  const std::vector<int64_t> stages = placement_.group(first, Axis::pp);
  for (const int64_t stage : stages) {
    for (const int64_t worker : placement_.group(stage, Axis::tp)) {
      if (worker != stages.back())
        orders.push_back({worker, order.arguments, order.items, {no_slot}});
    }
  }
  order.worker = stages.back();
  orders.push_back(std::move(order));
}

}  // namespace rollmesh::control
