#include "schema/parallel/reshard_plan.h"

#include <algorithm>
#include <map>
#include <stdexcept>

namespace rollmesh::schema {
namespace {

// A slice that a worker of the source placement can send.
struct Offer {
  int64_t worker;
  ParamSlice slice;
};

// All the offers of one weight, sorted by their first rows.
struct WeightOffers {
  std::vector<Offer> offers;
  int64_t tallest = 0;      // the most rows of any offer
  int64_t expert_rows = 0;  // the rows of one expert, if the weight stacks experts
};

int64_t first_row(const Offer& offer) { return offer.slice.rect.rows.first; }

// Adds the rectangles that are left of `rect` once `hole`, which lies within it, is taken out.
void add_remainder(const Rect& rect, const Rect& hole, std::vector<Rect>& rest) {
  const auto between = [](int64_t first, int64_t end) { return Range{first, end - first}; };
  for (const Rect& side : {Rect{between(rect.rows.first, hole.rows.first), rect.columns},
                           Rect{between(hole.rows.end(), rect.rows.end()), rect.columns},
                           Rect{hole.rows, between(rect.columns.first, hole.columns.first)},
                           Rect{hole.rows, between(hole.columns.end(), rect.columns.end())}}) {
    if (side.size() > 0) rest.push_back(side);
  }
}

// Chooses a sender for every value that a receiver wants.
class Matcher {
 public:
  Matcher(const ModelSpec& model, const Placement& from, const std::vector<std::string>& hosts)
      : hosts_(hosts), sent_(hosts.size()) {
    for (const ParamSpec& param : list_params(model))
      weights_.push_back({.expert_rows = param.experts > 0 ? param.shape[0] / param.experts : 0});
    const std::vector<ParamSlices> resident = list_resident(model, from);
    for (std::size_t slot = 0; slot < resident.size(); ++slot) {
      for (const ParamSlice& slice : resident[slot]) {
        WeightOffers& weight = weights_[slice.param];
        weight.offers.push_back({from.mesh.ranks[slot], slice});
        weight.tallest = std::max(weight.tallest, slice.rect.rows.size);
      }
    }
    for (WeightOffers& weight : weights_) std::ranges::sort(weight.offers, {}, first_row);
  }

  // Matching takes quadratic time in the number of offers that a rectangle meets. If the experts
  // are offered in stripes, they are therefore matched one at a time.
  void supply(int64_t receiver, const ParamSlice& wanted) {
    const WeightOffers& weight = weights_[wanted.param];
    const auto [rows, columns] = wanted.rect;
    const int64_t band = weight.tallest < weight.expert_rows ? weight.expert_rows : rows.end();
    for (int64_t first = rows.first / band * band; first < rows.end(); first += band)
      supply_band(receiver, wanted.narrow({intersect(rows, {first, band}), columns}));
  }

  // The copies that were chosen, by sender and receiver.
  [[nodiscard]] const auto& transfers() const { return transfers_; }

 private:
  void supply_band(int64_t receiver, const ParamSlice& wanted) {
    std::vector<Rect> missing = {wanted.rect};
    for (const auto& [sender, slice] : nearest_first(receiver, wanted)) {
      for (const Rect& rect : std::exchange(missing, {})) {
        const Rect common = intersect(rect, slice.rect);
        if (common.size() == 0) {
          missing.push_back(rect);
          continue;
        }
        transfers_[{sender, receiver}].push_back({slice.narrow(common), wanted.narrow(common)});
        sent_[sender] += sender == receiver ? 0 : common.size();
        add_remainder(rect, common, missing);
      }
    }
    if (!missing.empty()) throw std::logic_error("no worker holds a part of a weight");
  }

  [[nodiscard]] std::vector<Offer> nearest_first(int64_t receiver, const ParamSlice& wanted) const {
    const WeightOffers& weight = weights_[wanted.param];
    const auto starting_at = [&](int64_t row) {
      return std::ranges::lower_bound(weight.offers, row, {}, first_row);
    };
    std::vector<Offer> offers;
    std::ranges::copy_if(
        starting_at(wanted.rect.rows.first - weight.tallest), starting_at(wanted.rect.rows.end()),
        std::back_inserter(offers),
        [&](const Offer& offer) { return intersect(offer.slice.rect, wanted.rect).size() > 0; });
    std::ranges::sort(offers, {}, [&](const Offer& offer) {
      const auto& [worker, slice] = offer;
      return std::tuple(worker != receiver, hosts_[worker] != hosts_[receiver], sent_[worker],
                        worker, slice.tensor, slice.offset);
    });
    return offers;
  }

  const std::vector<std::string>& hosts_;
  std::vector<int64_t> sent_;
  std::vector<WeightOffers> weights_;
  std::map<std::pair<int64_t, int64_t>, std::vector<SliceCopy>> transfers_;
};

std::vector<std::vector<SliceCopy>> cut_into_messages(const std::vector<SliceCopy>& transfers,
                                                      int64_t limit) {
  std::vector<std::vector<SliceCopy>> messages;
  int64_t room = 0;
  for (const auto& [from, to] : transfers) {
    const auto [rows, columns] = from.rect;
    for (int64_t row = rows.first; row < rows.end();) {
      if (room < columns.size) {
        messages.emplace_back();
        room = std::max(limit, columns.size);
      }
      const Rect rect = {{row, std::min(rows.end() - row, room / columns.size)}, columns};
      messages.back().push_back({from.narrow(rect), to.narrow(rect)});
      room -= rect.size();
      row = rect.rows.end();
    }
  }
  return messages;
}

}  // namespace

std::vector<ReshardRoute> plan_reshard(const ModelSpec& model, const Placement& from,
                                       const Placement& to, const std::vector<std::string>& hosts) {
  Matcher matcher(model, from, hosts);
  const std::vector<ParamSlices> wanted = list_resident(model, to);
  for (std::size_t slot = 0; slot < wanted.size(); ++slot) {
    for (const ParamSlice& slice : wanted[slot]) matcher.supply(to.mesh.ranks[slot], slice);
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
    const int64_t in_flight = route_credits * std::max(outgoing[sender], incoming[receiver]);
    routes.push_back({sender, receiver, cut_into_messages(transfers, bucket_values / in_flight)});
  }
  return routes;
}

}  // namespace rollmesh::schema
