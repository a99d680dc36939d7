#include "schema/parallel/reshard_plan.h"

#include <algorithm>
#include <map>
#include <stdexcept>

namespace rollmesh::schema {
namespace {

struct Offer {
  int64_t worker;
  ParamSlice patch;
};

// What is left of `box` around `hole`, which lies within it.
void add_rest(const Rect& box, const Rect& hole, std::vector<Rect>& rest) {
  const auto between = [](int64_t first, int64_t end) { return Range{first, end - first}; };
  for (const Rect& side : {Rect{between(box.rows.first, hole.rows.first), box.columns},
                           Rect{between(hole.rows.end(), box.rows.end()), box.columns},
                           Rect{hole.rows, between(box.columns.first, hole.columns.first)},
                           Rect{hole.rows, between(hole.columns.end(), box.columns.end())}}) {
    if (side.size() > 0) rest.push_back(side);
  }
}

class Matcher {
 public:
  Matcher(const ModelSpec& model, const Placement& from, const std::vector<std::string>& hosts)
      : hosts_(hosts), sent_(hosts.size()) {
    const std::vector<ParamSlices> kept = list_resident(model, from);
    for (std::size_t slot = 0; slot < kept.size(); ++slot) {
      for (const ParamSlice& patch : kept[slot])
        offers_[patch.param].push_back({from.mesh[slot], patch});
    }
  }

  void supply(int64_t receiver, const ParamSlice& wanted) {
    std::vector<Rect> missing = {wanted.rect};
    for (const auto& [sender, patch] : nearest_first(receiver, wanted)) {
      for (const Rect& box : std::exchange(missing, {})) {
        const Rect common = intersect(box, patch.rect);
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
  [[nodiscard]] std::vector<Offer> nearest_first(int64_t receiver, const ParamSlice& wanted) const {
    std::vector<Offer> offers;
    std::ranges::copy_if(
        offers_.at(wanted.param), std::back_inserter(offers),
        [&](const Offer& offer) { return intersect(offer.patch.rect, wanted.rect).size() > 0; });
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
  std::map<std::pair<int64_t, int64_t>, std::vector<SliceCopy>> transfers_;
};

std::vector<std::vector<SliceCopy>> cut_parcels(const std::vector<SliceCopy>& transfers,
                                                int64_t limit) {
  std::vector<std::vector<SliceCopy>> parcels;
  int64_t room = 0;
  for (const auto& [from, to] : transfers) {
    const auto [rows, columns] = from.rect;
    for (int64_t row = rows.first; row < rows.end();) {
      if (room < columns.size) {
        parcels.emplace_back();
        room = std::max(limit, columns.size);
      }
      const Rect box = {{row, std::min(rows.end() - row, room / columns.size)}, columns};
      parcels.back().push_back({from.cut(box), to.cut(box)});
      room -= box.size();
      row = box.rows.end();
    }
  }
  return parcels;
}

}  // namespace

std::vector<ReshardRoute> plan_reshard(const ModelSpec& model, const Placement& from,
                                       const Placement& to, const std::vector<std::string>& hosts) {
  Matcher matcher(model, from, hosts);
  const std::vector<ParamSlices> wanted = list_resident(model, to);
  for (std::size_t slot = 0; slot < wanted.size(); ++slot) {
    for (const ParamSlice& patch : wanted[slot]) matcher.supply(to.mesh[slot], patch);
  }

  std::map<int64_t, int64_t> outgoing;
  std::map<int64_t, int64_t> incoming;
  for (const auto& [ends, transfers] : matcher.transfers()) {
    ++outgoing[ends.first];
    ++incoming[ends.second];
  }
  std::vector<ReshardRoute> routes;
  for (const auto& [ends, transfers] : matcher.transfers()) {
    const auto [sender, receiver] = ends;
    const int64_t on_their_way = route_credits * std::max(outgoing[sender], incoming[receiver]);
    routes.push_back({sender, receiver, cut_parcels(transfers, bucket_values / on_their_way)});
  }
  return routes;
}

}  // namespace rollmesh::schema
