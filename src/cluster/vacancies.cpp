#include "cluster/vacancies.h"

namespace rollmesh::cluster {
namespace {

constexpr const char* replacements_key = "allows replacements";

// Counts the slot's offers. Offer n is for replacement n.
std::string offers_key(int64_t slot) { return concat("offers of slot ", slot); }
// Counts the attempts to take one offer. The first succeeds.
std::string takers_key(int64_t slot, int64_t offer) {
  return concat("takers of offer ", offer, " of slot ", slot);
}

}  // namespace

void allow_replacements(const Membership& controller) {
  controller.store().add(replacements_key, 1);
}

bool allows_replacements(const Store& store) { return store.add(replacements_key, 0) > 0; }

void offer_slot(const Membership& controller, int64_t slot) {
  const Store& store = controller.store();
  const int64_t offer = store.add(offers_key(slot), 0);
  if (offer == 0 || store.add(takers_key(slot, offer), 0) > 0) store.add(offers_key(slot), 1);
}

std::optional<int64_t> take_offer(const Store& store, const std::vector<int64_t>& slots,
                                  int64_t workers, const WaitOptions& options) {
  std::optional<int64_t> rank;
  const auto take_any = [&] {
    for (const int64_t slot : slots) {
      const int64_t offer = store.add(offers_key(slot), 0);
      if (offer == 0 || store.add(takers_key(slot, offer), 1) > 1) continue;
      rank = slot + (offer * workers);
      return true;
    }
    return false;
  };
  store.wait(take_any, options);
  return rank;
}

}  // namespace rollmesh::cluster
