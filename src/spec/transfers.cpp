#include "spec/transfers.h"

#include <algorithm>
#include <map>
#include <stdexcept>

namespace rollmesh::spec {
namespace {

struct Offer {
  int64_t worker;
  Patch patch;
};

// What is left of `box` around `hole`, which lies within it.
void add_rest(const Box& box, const Box& hole, std::vector<Box>& rest) {
  const auto between = [](int64_t first, int64_t end) { return Range{first, end - first}; };
  for (const Box& side : {Box{between(box.rows.first, hole.rows.first), box.columns},
                          Box{between(hole.rows.end(), box.rows.end()), box.columns},
                          Box{hole.rows, between(box.columns.first, hole.columns.first)},
                          Box{hole.rows, between(hole.columns.end(), box.columns.end())}}) {
    if (side.size() > 0) rest.push_back(side);
  }
}

class Matcher {
 public:
  Matcher(const Model& model, const Placement& from, const std::vector<std::string>& hosts)
      : hosts_(hosts), sent_(hosts.size()) {
    const std::vector<Patches> kept = list_kept(model, from);
    for (std::size_t slot = 0; slot < kept.size(); ++slot) {
      for (const Patch& patch : kept[slot])
        offers_[patch.weight].push_back({from.mesh[slot], patch});
    }
  }

  void supply(int64_t receiver, const Patch& wanted) {
    std::vector<Box> missing = {wanted.box};
    for (const auto& [sender, patch] : nearest_first(receiver, wanted)) {
      for (const Box& box : std::exchange(missing, {})) {
        const Box common = overlap(box, patch.box);
        if (common.size() == 0) {
          missing.push_back(box);
          continue;
        }
        transfers_[{sender, receiver}].push_back({patch.cut(common), wanted.cut(common)});
        sent_[sender] += sender == receiver ? 0 : common.size();
        add_rest(box, common, missing);
      }
    }
    if (!missing.empty()) throw std::logic_error("no worker holds a part of a weight");
  }

  // By sender and receiver.
  [[nodiscard]] const auto& transfers() const { return transfers_; }

 private:
  [[nodiscard]] std::vector<Offer> nearest_first(int64_t receiver, const Patch& wanted) const {
    std::vector<Offer> offers;
    std::ranges::copy_if(
        offers_.at(wanted.weight), std::back_inserter(offers),
        [&](const Offer& offer) { return overlap(offer.patch.box, wanted.box).size() > 0; });
    std::ranges::sort(offers, {}, [&](const Offer& offer) {
      const auto& [worker, patch] = offer;
      return std::tuple(worker != receiver, hosts_[worker] != hosts_[receiver], sent_[worker],
                        worker, patch.tensor, patch.offset);
    });
    return offers;
  }

  const std::vector<std::string>& hosts_;
  std::vector<int64_t> sent_;
  std::map<int64_t, std::vector<Offer>> offers_;  // by weight
  std::map<std::pair<int64_t, int64_t>, std::vector<Transfer>> transfers_;
};

std::vector<std::vector<Transfer>> cut_parcels(const std::vector<Transfer>& transfers,
                                               int64_t limit) {
  std::vector<std::vector<Transfer>> parcels;
  int64_t room = 0;
  for (const auto& [from, to] : transfers) {
    const auto [rows, columns] = from.box;
    for (int64_t row = rows.first; row < rows.end();) {
      if (room < columns.size) {
        parcels.emplace_back();
        room = std::max(limit, columns.size);
      }
      const Box box = {{row, std::min(rows.end() - row, room / columns.size)}, columns};
      parcels.back().push_back({from.cut(box), to.cut(box)});
      room -= box.size();
      row = box.rows.end();
    }
  }
  return parcels;
}

}  // namespace

std::vector<Route> list_routes(const Model& model, const Placement& from, const Placement& to,
                               const std::vector<std::string>& hosts) {
  Matcher matcher(model, from, hosts);
  const std::vector<Patches> wanted = list_kept(model, to);
  for (std::size_t slot = 0; slot < wanted.size(); ++slot) {
    for (const Patch& patch : wanted[slot]) matcher.supply(to.mesh[slot], patch);
  }

  std::map<int64_t, int64_t> outgoing;
  std::map<int64_t, int64_t> incoming;
  for (const auto& [ends, transfers] : matcher.transfers()) {
    ++outgoing[ends.first];
    ++incoming[ends.second];
  }
  std::vector<Route> routes;
  for (const auto& [ends, transfers] : matcher.transfers()) {
    const auto [sender, receiver] = ends;
    const int64_t on_their_way = route_credits * std::max(outgoing[sender], incoming[receiver]);
    routes.push_back({sender, receiver, cut_parcels(transfers, bucket_values / on_their_way)});
  }
  return routes;
}

}  // namespace rollmesh::spec
