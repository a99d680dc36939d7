#include "generate/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <tuple>

#include "base/error.h"

namespace rollmesh::generate {
namespace {

// Returns a request whose prompt begins with `shared` tokens that are the same in every request.
SchedulerRequest make_request(int64_t id, int64_t prompt, int64_t samples, int64_t new_tokens,
                              int64_t shared = 0) {
  std::vector<schema::TokenId> tokens(prompt, static_cast<schema::TokenId>(id + 1));
  std::fill_n(tokens.begin(), std::min(shared, prompt), 0);
  return {id, tokens, std::vector<int64_t>(samples), new_tokens};
}

// Runs requests to their end, and checks that every KV slot that a sequence reads holds what that
// sequence expects. With state slots, it checks the state that each chunk starts from too.
class Simulation {
 public:
  Simulation(const schema::CallOptions& options, std::vector<SchedulerRequest> requests,
             int end_one_in, int64_t pp = 1)
      : options_(options),
        pp_(pp),
        scheduler_(options, pp),
        requests_(std::move(requests)),
        slots_(options.cache_tokens),
        states_(options.state_slots),
        end_one_in_(end_one_in) {
    for (const SchedulerRequest& request : requests_) scheduler_.add(request);
    while (finished_ < std::ssize(requests_) && !::testing::Test::HasFailure()) run_batch();
    EXPECT_EQ(scheduler_.pages_in_use(), 0);
    EXPECT_EQ(scheduler_.state_slots_in_use(), 0);
  }

  [[nodiscard]] int64_t computed_tokens() const { return computed_tokens_; }
  [[nodiscard]] int64_t batches() const { return batches_; }

 private:
  // What a KV slot holds: (request, sample, position), or (token id, `prompt_index`, position).
  using Key = std::tuple<int64_t, int64_t, int64_t>;

  void run_batch() {
    const std::vector<ScheduledTokens> batch = scheduler_.schedule();
    const int64_t before = computed_tokens_;
    for (const ScheduledTokens& chunk : batch) execute(chunk);
    EXPECT_LE(computed_tokens_ - before, options_.micro_batch_tokens);
    in_flight_.push_back(batch);
    if (std::ssize(in_flight_) == pp_) complete_oldest_batch();
    batches_ += batch.empty() ? 0 : 1;
  }

  void complete_oldest_batch() {
    ASSERT_FALSE(std::ranges::all_of(in_flight_, &std::vector<ScheduledTokens>::empty));
    for (const ScheduledTokens& chunk : in_flight_.front()) {
      for (int64_t sample = chunk.sampled.first; sample < chunk.sampled.end(); ++sample) {
        int64_t& length = lengths_[{chunk.request, sample}];
        EXPECT_EQ(length, chunk.sample == prompt_index ? 0 : chunk.tokens.end());
        const bool ends = ++length == requests_[chunk.request].max_new_tokens ||
                          (end_one_in_ > 0 && random_() % end_one_in_ == 0);
        if (!ends) {
          scheduler_.extend_sample(chunk.request, sample, length);
        } else if (scheduler_.end_sample(chunk.request, sample)) {
          ++finished_;
        }
      }
    }
    in_flight_.pop_front();
  }

  void execute(const ScheduledTokens& chunk) {
    const std::vector<schema::TokenId>& prompt = requests_[chunk.request].prompt;
    const int64_t prefix = chunk.sample == prompt_index ? 0 : std::ssize(prompt);
    int64_t position = 0;
    std::vector<Key> history;
    for (const Range& run : chunk.keys) {
      for (int64_t slot = run.first; slot < run.end(); ++slot, ++position) {
        const Key key = position < std::ssize(prompt)
                            ? Key{prompt[position], prompt_index, position}
                            : Key{chunk.request, chunk.sample, position - prefix};
        if (position >= prefix + chunk.tokens.first) slots_.at(slot) = key;
        ASSERT_EQ(slots_.at(slot), key);
        history.push_back(key);
      }
    }
    EXPECT_EQ(position, prefix + chunk.tokens.end());
    computed_tokens_ += chunk.tokens.size;
    if (states_.empty()) return;
    const auto [from, to] = chunk.state;
    ASSERT_EQ(from == kernels::no_state ? std::vector<Key>() : states_.at(from),
              std::vector(history.begin(), history.end() - chunk.tokens.size));
    states_.at(to) = history;
  }

  schema::CallOptions options_;
  int64_t pp_;
  Scheduler scheduler_;
  std::vector<SchedulerRequest> requests_;
  std::vector<Key> slots_;
  std::vector<std::vector<Key>> states_;  // the tokens that each state slot has seen
  int end_one_in_;
  std::map<std::pair<int64_t, int64_t>, int64_t> lengths_;
  std::mt19937 random_{1};
  std::deque<std::vector<ScheduledTokens>> in_flight_;
  int64_t computed_tokens_ = 0;
  int64_t batches_ = 0;
  int64_t finished_ = 0;
};

TEST(SchedulerTest, PrefillsAndStoresEachPromptOnce) {
  // The KV cache has exactly the pages that two prompts and sixteen samples need.
  const Simulation run({.micro_batch_tokens = 1000, .cache_tokens = 80 + 96 + (16 * 64)},
                       {make_request(0, 70, 8, 64), make_request(1, 90, 8, 64)}, 0);
  EXPECT_EQ(run.computed_tokens(), 70 + 90 + (16 * 63));
  EXPECT_EQ(run.batches(), 64);
}

TEST(SchedulerTest, PrefillsTheFullPagesOfASharedPrefixOnce) {
  // The large cache runs both requests together, and the small one runs them one after the other.
  for (const int64_t cache_tokens : {4096, 96}) {
    const Simulation run({.micro_batch_tokens = 1000, .cache_tokens = cache_tokens},
                         {make_request(0, 70, 1, 1, 50), make_request(1, 70, 1, 1, 50)}, 0);
    EXPECT_EQ(run.computed_tokens(), 70 + (70 - 48));
  }
}

TEST(SchedulerTest, SharesNoPageBetweenAdaptersOrCacheScopes) {
  SchedulerRequest adapted = make_request(1, 70, 1, 1, 70);
  adapted.adapter = 1;
  SchedulerRequest scoped = make_request(2, 70, 1, 1, 70);
  scoped.cache_scope = 1;
  const Simulation run({.micro_batch_tokens = 1000, .cache_tokens = 4096},
                       {make_request(0, 70, 1, 1, 70), adapted, scoped}, 0);
  EXPECT_EQ(run.computed_tokens(), 3 * 70);
}

TEST(SchedulerTest, KeepsABatchInFlightForEveryPipelineStage) {
  const Simulation run({.micro_batch_tokens = 1000, .cache_tokens = 4096},
                       {make_request(0, 70, 8, 64), make_request(1, 90, 8, 64)}, 0, 4);
  EXPECT_EQ(run.computed_tokens(), 70 + 90 + (16 * 63));
  EXPECT_NEAR(run.batches(), 4 * 64, 16);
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
    schema::CallOptions options = {.micro_batch_tokens = up_to(80),
                                   .cache_tokens = (pages + up_to(12) - 1) * schema::page_tokens};
    EXPECT_GT(Simulation(options, requests, trial % 2 * 30, pp).computed_tokens(), 0);
    options.state_slots = 1 + up_to(20);
    EXPECT_GT(Simulation(options, requests, trial % 2 * 30, pp).computed_tokens(), 0);
  }
}

TEST(SchedulerTest, RunsAsManySamplesAtOnceAsHaveStateSlots) {
  // The prompt is computed once and keeps a slot, so the eight samples run in two waves.
  const Simulation run({.micro_batch_tokens = 1000, .cache_tokens = 4096, .state_slots = 5},
                       {make_request(0, 70, 8, 64)}, 0);
  EXPECT_EQ(run.computed_tokens(), 70 + (8 * 63));
  EXPECT_EQ(run.batches(), 1 + (2 * 63));
}

TEST(SchedulerTest, AnOnlySampleNeedsNoStateSlotBesideItsPrompts) {
  const Simulation run({.micro_batch_tokens = 1000, .cache_tokens = 4096, .state_slots = 2},
                       {make_request(0, 70, 1, 64), make_request(1, 70, 1, 64)}, 0);
  EXPECT_EQ(run.batches(), 64);
}

TEST(SchedulerTest, ReusesAPrefixOnlyUpToASavedState) {
  const schema::CallOptions options = {
      .micro_batch_tokens = 1000, .cache_tokens = 4096, .state_slots = 16};
  // A prompt saves its state before its last page, which serves a prompt that extends it.
  EXPECT_EQ(Simulation(options, {make_request(0, 70, 1, 1, 70), make_request(1, 90, 1, 1, 90)}, 0)
                .computed_tokens(),
            70 + (90 - 64));
  // The second prompt finds no state where it leaves the first, and saves one for the third.
  EXPECT_EQ(Simulation(options,
                       {make_request(0, 70, 1, 1, 50), make_request(1, 70, 1, 1, 50),
                        make_request(2, 70, 1, 1, 50)},
                       0)
                .computed_tokens(),
            70 + 70 + (70 - 48));
}

TEST(SchedulerTest, KeepsAMuchUsedStateWhileRequestsWaitForSlots) {
  std::vector<SchedulerRequest> requests;
  for (int64_t id = 0; id < 100; ++id) requests.push_back(make_request(id, 70, 1, 1, 50));
  const Simulation run({.micro_batch_tokens = 70, .cache_tokens = 4096, .state_slots = 32},
                       requests, 0);
  EXPECT_EQ(run.computed_tokens(), 70 + 70 + (98 * (70 - 48)));
}

TEST(SchedulerTest, RefusesWhatCouldNeverFit) {
  Scheduler scheduler({.micro_batch_tokens = 8, .cache_tokens = 32}, 1);
  EXPECT_THROW(scheduler.add(make_request(0, 17, 1, 2)), InputError);
  EXPECT_THROW(scheduler.add(make_request(0, 0, 1, 2)), InputError);
  EXPECT_TRUE(scheduler.schedule().empty());
}

}  // namespace
}  // namespace rollmesh::generate
