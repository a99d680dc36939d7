#pragma once

#include <gtest/gtest.h>

#include <array>
#include <limits>
#include <random>

#include "base/integers.h"
#include "base/json.h"

namespace rollmesh::testing {

// Randomly damages well-formed input. The seed is fixed, except under `--gtest_shuffle`, where it
// is GoogleTest's. So `--gtest_shuffle --gtest_repeat=N` explores new cases.
class Mutator {
 public:
  // Returns a random number in [0, bound).
  std::size_t below(std::size_t bound) { return random_() % bound; }

  // Returns a random integer that is likely to hit an edge case.
  int64_t edge() {
    const auto power = static_cast<int64_t>(std::uint64_t{1} << below(63));
    const std::array edges = {power,
                              power - 1,
                              -power,
                              static_cast<int64_t>(below(70)),
                              std::numeric_limits<int64_t>::max(),
                              std::numeric_limits<int64_t>::min()};
    return edges.at(below(edges.size()));
  }

  // Overwrites, deletes or repeats a few runs of bytes, or truncates the text.
  std::string bytes(std::string text) {
    for (std::size_t left = 1 + below(3); left > 0 && !text.empty(); --left) {
      const std::size_t at = below(text.size());
      const std::size_t size = 1 + below(8);
      switch (below(6)) {
        case 0:
          text.erase(at, size);
          break;
        case 1:
          text.insert(at, text.substr(below(text.size()), size));
          break;
        case 2:
          text.resize(at);
          break;
        case 3:
          text.insert(at, below(50) == 0 ? 100'000 : size, text[at]);
          break;
        default:
          text[at] = static_cast<char>(random_());
      }
    }
    return text;
  }

  // Replaces or removes a few values. The result is valid JSON, so the damage gets past the parser.
  Json values(Json document) {
    for (std::size_t left = 1 + below(3); left > 0; --left) {
      std::vector<Json*> all = {&document};
      for (std::size_t at = 0; at < all.size(); ++at) {
        if (!all[at]->is_structured()) continue;
        for (Json& item : *all[at]) all.push_back(&item);
      }
      Json& victim = *all[below(all.size())];
      if (victim.is_structured() && !victim.empty() && below(2) == 0) {
        victim.erase(std::next(victim.begin(), static_cast<int64_t>(below(victim.size()))));
        continue;
      }
      const Json others = {
          nullptr, true, 0.5, "", Json::array(), Json::object(), *all[below(all.size())]};
      victim = below(2) == 0 ? Json(edge()) : others[below(others.size())];
    }
    return document;
  }

 private:
  std::mt19937_64 random_{static_cast<std::uint64_t>(
      GTEST_FLAG_GET(shuffle) ? ::testing::UnitTest::GetInstance()->random_seed() : 0)};
};

// Calls `decode` `cases` times, and expects it to throw `Refusal` in some cases but not in all.
// Otherwise the damage would be too slight or too severe to test anything.
template <class Refusal = std::exception, class Decode>
void fuzz(int64_t cases, const Decode& decode) {
  Mutator mutator;
  int64_t refused = 0;
  for (int64_t index = 0; index < cases; ++index) {
    try {
      decode(mutator);
    } catch (const std::bad_alloc&) {
      FAIL() << "case " << index << " took all the memory";
    } catch (const Refusal&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, cases);
}

}  // namespace rollmesh::testing
