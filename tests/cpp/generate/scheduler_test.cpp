#include "generate/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <tuple>

#include "base/error.h"

namespace rollmesh::generate {
namespace {

// Its prompt begins with `shared` tokens that all have.
SchedulerRequest make_request(int64_t id, int64_t prompt, int64_t samples, int64_t new_tokens,
                              int64_t shared = 0) {
  std::vector<schema::TokenId> tokens(prompt, static_cast<schema::TokenId>(id + 1));
  std::fill_n(tokens.begin(), std::min(shared, prompt), 0);
  return {id, tokens, std::vector<int64_t>(samples), new_tokens};
}

// Runs requests to their end, and checks that each pass reads the keys that its sequences wrote.
class Simulation {
 public:
  Simulation(const schema::CallOptions& layout, std::vector<SchedulerRequest> requests,
             int end_one_in, int64_t pp = 1)
      : layout_(layout),
        pp_(pp),
        scheduler_(layout, pp),
        requests_(std::move(requests)),
        slots_(layout.cache_tokens),
        end_one_in_(end_one_in) {
    for (const SchedulerRequest& request : requests_) scheduler_.add(request);
    while (finished_ < std::ssize(requests_) && !::testing::Test::HasFailure()) run_pass();
    EXPECT_EQ(scheduler_.pages_in_use(), 0);
  }

  [[nodiscard]] int64_t fed() const { return fed_; }
  [[nodiscard]] int64_t passes() const { return passes_; }

 private:
  using Key = std::tuple<int64_t, int64_t, int64_t>;  // request or a prompt's id, sample, position

  void run_pass() {
    const std::vector<ScheduledTokens> pass = scheduler_.schedule();
    const int64_t before = fed_;
    for (const ScheduledTokens& work : pass) feed(work);
    EXPECT_LE(fed_ - before, layout_.micro_batch_tokens);
    flights_.push_back(pass);
    if (std::ssize(flights_) == pp_) land();
    passes_ += pass.empty() ? 0 : 1;
  }

  void land() {
    ASSERT_FALSE(std::ranges::all_of(flights_, &std::vector<ScheduledTokens>::empty));
    for (const ScheduledTokens& work : flights_.front()) {
      for (int64_t sample = work.sampled.first; sample < work.sampled.end(); ++sample) {
        int64_t& length = lengths_[{work.request, sample}];
        EXPECT_EQ(length, work.sample == the_prompt ? 0 : work.tokens.end());
        const bool ends = ++length == requests_[work.request].max_new_tokens ||
                          (end_one_in_ > 0 && random_() % end_one_in_ == 0);
        if (scheduler_.update_from_output(work.request, sample, ends)) ++finished_;
      }
    }
    flights_.pop_front();
  }

  void feed(const ScheduledTokens& work) {
    const std::vector<schema::TokenId>& prompt = requests_[work.request].prompt;
    const int64_t prefix = work.sample == the_prompt ? 0 : std::ssize(prompt);
    int64_t position = 0;
    for (const Range& run : work.keys) {
      for (int64_t slot = run.first; slot < run.end(); ++slot, ++position) {
        const Key key = position < std::ssize(prompt)
                            ? Key{prompt[position], the_prompt, position}
                            : Key{work.request, work.sample, position - prefix};
        if (position >= prefix + work.tokens.first) slots_.at(slot) = key;
        ASSERT_EQ(slots_.at(slot), key);
      }
    }
    EXPECT_EQ(position, prefix + work.tokens.end());
    fed_ += work.tokens.size;
  }

  schema::CallOptions layout_;
  int64_t pp_;
  Scheduler scheduler_;
  std::vector<SchedulerRequest> requests_;
  std::vector<Key> slots_;
  int end_one_in_;
  std::map<std::pair<int64_t, int64_t>, int64_t> lengths_;
  std::mt19937 random_{1};
  std::deque<std::vector<ScheduledTokens>> flights_;
  int64_t fed_ = 0;
  int64_t passes_ = 0;
  int64_t finished_ = 0;
};

TEST(SchedulerTest, FeedsAndStoresEachPromptOnce) {
  // Exactly the pages of two prompts and sixteen samples.
  const Simulation run({.micro_batch_tokens = 1000, .cache_tokens = 80 + 96 + (16 * 64)},
                       {make_request(0, 70, 8, 64), make_request(1, 90, 8, 64)}, 0);
  EXPECT_EQ(run.fed(), 70 + 90 + (16 * 63));
  EXPECT_EQ(run.passes(), 64);
}

TEST(SchedulerTest, FeedsTheWholePagesOfASharedBeginningOnce) {
  // Together, and then one after the other.
  for (const int64_t cache_tokens : {4096, 96}) {
    const Simulation run({.micro_batch_tokens = 1000, .cache_tokens = cache_tokens},
                         {make_request(0, 70, 1, 1, 50), make_request(1, 70, 1, 1, 50)}, 0);
    EXPECT_EQ(run.fed(), 70 + (70 - 48));
  }
}

TEST(SchedulerTest, SharesNoPageBetweenAdaptersOrCacheScopes) {
  SchedulerRequest adapted = make_request(1, 70, 1, 1, 70);
  adapted.adapter = 1;
  SchedulerRequest scoped = make_request(2, 70, 1, 1, 70);
  scoped.cache_scope = 1;
  const Simulation run({.micro_batch_tokens = 1000, .cache_tokens = 4096},
                       {make_request(0, 70, 1, 1, 70), adapted, scoped}, 0);
  EXPECT_EQ(run.fed(), 3 * 70);
}

TEST(SchedulerTest, EveryStageHasAPassToWorkOn) {
  const Simulation run({.micro_batch_tokens = 1000, .cache_tokens = 4096},
                       {make_request(0, 70, 8, 64), make_request(1, 90, 8, 64)}, 0, 4);
  EXPECT_EQ(run.fed(), 70 + 90 + (16 * 63));
  EXPECT_NEAR(run.passes(), 4 * 64, 16);
}

TEST(SchedulerTest, FinishesAnyRequestsInAnyCacheThatHoldsOneSample) {
  std::mt19937 random(0);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<SchedulerRequest> requests;
    int64_t pages = 0;
    for (int64_t id = 0, count = up_to(6); id < count; ++id) {
      const SchedulerRequest& request =
          requests.emplace_back(make_request(id, up_to(70), up_to(5), up_to(70), up_to(70)));
      pages = std::max(
          pages, pages_for(std::ssize(request.prompt)) + pages_for(request.max_new_tokens - 1));
    }
    const int64_t pp = up_to(4);
    const schema::CallOptions layout = {
        .micro_batch_tokens = up_to(80),
        .cache_tokens = (pages + up_to(12) - 1) * schema::page_tokens};
    EXPECT_GT(Simulation(layout, requests, trial % 2 * 30, pp).fed(), 0);
  }
}

TEST(SchedulerTest, RefusesWhatCouldNeverFit) {
  Scheduler scheduler({.micro_batch_tokens = 8, .cache_tokens = 32}, 1);
  EXPECT_THROW(scheduler.add(make_request(0, 17, 1, 2)), InputError);
  EXPECT_THROW(scheduler.add(make_request(0, 0, 1, 2)), InputError);
  EXPECT_TRUE(scheduler.schedule().empty());
}

}  // namespace
}  // namespace rollmesh::generate
